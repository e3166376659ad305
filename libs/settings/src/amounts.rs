//! Sizes and numbers of cores, as people write them.

use std::fmt;
use std::str::FromStr;

use crate::Malformed;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
/// Far more than any machine has, and exact in an `f64`.
const MAX_BYTES: f64 = (1_u64 << 50) as f64;

/// A number of bytes. `G`, `Gi` and `GiB` are powers of 1024, and `GB` of 1000.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let parse = |text: &str| {
            let (number, unit) =
                text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
            let (prefix, suffix) = unit.split_at_checked(unit.len().min(1))?;
            let power = if unit.is_empty() { 0 } else { "bkmgt".find(prefix)? };
            let base: f64 = match suffix {
                "" | "i" | "ib" => 1024.0,
                "b" => 1000.0,
                _ => return None,
            };
            let bytes = number.trim().parse::<f64>().ok()? * base.powi(power as i32);
            (1.0..=MAX_BYTES).contains(&bytes).then_some(Self(bytes as u64))
        };
        let malformed = || Malformed::new("a size such as 512MiB or 2GiB", text);
        parse(&text.trim().to_ascii_lowercase()).ok_or_else(malformed)
    }
}

/// In the largest unit that is exact.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.trailing_zeros() as usize / 10).min(UNITS.len() - 1);
        write!(f, "{}{}", self.0 >> (10 * power), UNITS[power])
    }
}

/// A share of the CPU, in thousandths of a core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cores(pub u32);

impl Cores {
    const EXPECTED: &str = "a number of cores from 0.01 to 4096";

    /// Rounds to a thousandth.
    pub fn new(cores: f64) -> Result<Self, Malformed> {
        match cores {
            0.01..=4096.0 => Ok(Self((cores * 1000.0).round() as u32)),
            _ => Err(Malformed::new(Self::EXPECTED, &cores.to_string())),
        }
    }

    /// The number of cores.
    pub fn get(self) -> f64 {
        f64::from(self.0) / 1000.0
    }
}

impl FromStr for Cores {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        Self::new(text.trim().parse().map_err(|_| Malformed::new(Self::EXPECTED, text))?)
    }
}

impl fmt::Display for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

serde_as_text!(Size, Cores);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_read_as_people_write_it() {
        for (text, shown) in [
            ("512MiB", "512MiB"),
            ("512m", "512MiB"),
            (" 1.5 Gi ", "1536MiB"),
            ("2048GIB", "2TiB"),
            ("1kB", "1000B"),
            ("4096", "4KiB"),
        ] {
            assert_eq!(text.parse::<Size>().unwrap().to_string(), shown);
        }
        for text in ["", "MiB", "0", "-1G", "1X", "1Gibs", "NaN", "1e3", "9999999T", "1é"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn cores_are_a_sane_number() {
        assert_eq!("0.25".parse(), Ok(Cores(250)));
        assert!(["0", "-1", "NaN", "inf", "two"].iter().all(|it| it.parse::<Cores>().is_err()));
    }
}
