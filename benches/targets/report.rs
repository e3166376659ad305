//! The table of results that is printed at the end.

use std::fmt;

use anyhow::Result;

use crate::rig::Rig;

const MAX_CORE_MIB: f64 = 150.0;

#[derive(Clone, Copy)]
pub(crate) enum Figure {
    PerSecond(f64),
    MibPerSecond(f64),
    Seconds(f64),
    Mib(f64),
    Megabytes(f64),
    Percent(f64),
}

/// What a figure must be: as a multiple of its yardstick if it has one, and else by itself.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Default)]
pub(crate) struct Report {
    lines: Vec<String>,
    /// The core's highest peak of memory, and in which group.
    peak: Option<(f64, String)>,
}

impl Report {
    pub(crate) fn compare(
        &mut self,
        work: &str,
        ours: Figure,
        (peer, theirs): (&str, Figure),
        target: Target,
    ) {
        let ratio = ours.value() / theirs.value();
        self.add(format!(
            "| {work} | {ours} | {peer}: {theirs} | {ratio:.2} | {target} | {} |",
            target.verdict(ratio)
        ));
    }

    /// For a comparison that has no target.
    pub(crate) fn beside(&mut self, work: &str, ours: Figure, (peer, theirs): (&str, Figure)) {
        let ratio = ours.value() / theirs.value();
        self.add(format!("| {work} | {ours} | {peer}: {theirs} | {ratio:.2} | | |"));
    }

    pub(crate) fn state(&mut self, work: &str, ours: Figure, target: Target) {
        self.add(format!("| {work} | {ours} | | | {target} | {} |", target.verdict(ours.value())));
    }

    pub(crate) fn without_target(&mut self, work: &str, ours: Figure) {
        self.add(format!("| {work} | {ours} | | | | |"));
    }

    /// For a figure whose yardstick could not be measured.
    pub(crate) fn unjudged(&mut self, work: &str, ours: Figure, why: &str) {
        self.add(format!("| {work} | {ours} | {why} | | | **not judged** |"));
    }

    pub(crate) fn skipped(&mut self, work: &str, why: &str) {
        self.add(format!("| {work} | | {why} | | | **not measured** |"));
    }

    /// Every group ends with this.
    pub(crate) fn note_memory(&mut self, group: &str, rig: &Rig) -> Result<()> {
        let peak = rig.core.memory("VmHWM")?;
        eprintln!("  the core's memory peaked at {peak:.0} MiB");
        if self.peak.as_ref().is_none_or(|(highest, _)| peak > *highest) {
            self.peak = Some((peak, group.into()));
        }
        Ok(())
    }

    fn add(&mut self, line: String) {
        eprintln!("  {line}");
        self.lines.push(line);
    }

    pub(crate) fn print(mut self) {
        if let Some((peak, group)) = self.peak.take() {
            let work = format!("Memory of the core at its highest, in `{group}`");
            self.state(&work, Figure::Mib(peak), Target::AtMost(MAX_CORE_MIB));
        }
        println!(
            "| Work | Leasehold | Yardstick | Ratio | Target | Met |\n|---|---|---|---|---|---|"
        );
        self.lines.iter().for_each(|line| println!("{line}"));
    }
}

impl Figure {
    fn value(self) -> f64 {
        let (Self::PerSecond(it)
        | Self::MibPerSecond(it)
        | Self::Seconds(it)
        | Self::Mib(it)
        | Self::Megabytes(it)
        | Self::Percent(it)) = self;
        it
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::PerSecond(it) => write!(f, "{it:.0}/s"),
            Self::MibPerSecond(it) => write!(f, "{it:.0} MiB/s"),
            Self::Seconds(it) if it < 0.01 => write!(f, "{:.2} ms", it * 1e3),
            Self::Seconds(it) => write!(f, "{:.0} ms", it * 1e3),
            Self::Megabytes(it) => write!(f, "{it:.1} MB"),
            Self::Mib(it) if it < 10.0 => write!(f, "{it:.1} MiB"),
            Self::Mib(it) => write!(f, "{it:.0} MiB"),
            Self::Percent(it) => write!(f, "{it:.2}%"),
        }
    }
}

impl Target {
    fn verdict(self, value: f64) -> &'static str {
        match self {
            Self::AtLeast(least) if value >= least => "yes",
            Self::AtMost(most) if value <= most => "yes",
            _ => "**no**",
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "≥ {least}"),
            Self::AtMost(most) => write!(f, "≤ {most}"),
        }
    }
}
