//! The settings together: how they are combined, compared and sent to a worker.

use leasehold_proto::provider::v1::{self as wire, Capability};
use serde::{Deserialize, Serialize};

use crate::{Cores, Egress, Image, Malformed, Size};

/// What a provider is to enforce on one sandbox. What is `None` is left to the provider.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Settings {
    /// The image to start from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
    /// The most CPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cores>,
    /// The most memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    /// The most that it may write, beyond its image and template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk: Option<Size>,
    /// Where it may connect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress: Option<Egress>,
}

/// One setting that has a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// Its field's name.
    pub name: &'static str,
    /// What a provider must declare in order to take it.
    pub capability: Capability,
    /// As people write it.
    pub value: String,
}

impl Settings {
    /// Those that have a value.
    pub fn given(&self) -> impl Iterator<Item = Setting> + use<> {
        let Self { image, cpu, memory, disk, egress } = self;
        let all = [
            ("image", Capability::Image, image.as_ref().map(Image::to_string)),
            ("cpu", Capability::CpuLimit, cpu.as_ref().map(Cores::to_string)),
            ("memory", Capability::MemoryLimit, memory.as_ref().map(Size::to_string)),
            ("disk", Capability::DiskLimit, disk.as_ref().map(Size::to_string)),
            ("egress", Capability::Egress, egress.as_ref().map(Egress::to_string)),
        ];
        all.into_iter().filter_map(|(name, capability, value)| {
            Some(Setting { name, capability, value: value? })
        })
    }

    /// These, and `others` where these have no value.
    pub fn or(&self, others: &Self) -> Self {
        Self {
            image: self.image.as_ref().or(others.image.as_ref()).cloned(),
            cpu: self.cpu.or(others.cpu),
            memory: self.memory.or(others.memory),
            disk: self.disk.or(others.disk),
            egress: self.egress.as_ref().or(others.egress.as_ref()).cloned(),
        }
    }

    /// The first of these that `others` lacks, or has another value for.
    pub fn first_not_in(&self, others: &Self) -> Option<Setting> {
        self.given().find(|own| others.given().all(|other| other != *own))
    }

    /// The first of the `ceiling`'s that these go beyond. Images are not compared.
    pub fn first_above(&self, ceiling: &Self) -> Option<Setting> {
        let is_wider = |(own, most): (&Egress, &Egress)| !most.covers(own);
        let exceeded = Self {
            image: None,
            cpu: ceiling.cpu.filter(|most| self.cpu > Some(*most)),
            memory: ceiling.memory.filter(|most| self.memory > Some(*most)),
            disk: ceiling.disk.filter(|most| self.disk > Some(*most)),
            egress: (self.egress.as_ref().zip(ceiling.egress.as_ref()))
                .filter(|pair| is_wider(*pair))
                .map(|(_, most)| most.clone()),
        };
        exceeded.given().next()
    }
}

impl From<Settings> for wire::Settings {
    fn from(Settings { image, cpu, memory, disk, egress }: Settings) -> Self {
        Self {
            image: image.map(|it| it.to_string()).unwrap_or_default(),
            cpu: cpu.map_or(0.0, Cores::get),
            memory_bytes: memory.map_or(0, |it| it.0),
            disk_bytes: disk.map_or(0, |it| it.0),
            egress: egress.map(|it| it.to_list()).unwrap_or_default(),
        }
    }
}

impl TryFrom<wire::Settings> for Settings {
    type Error = Malformed;

    fn try_from(wire: wire::Settings) -> Result<Self, Malformed> {
        let size = |bytes: u64| (bytes > 0).then(|| bytes.to_string().parse()).transpose();
        Ok(Self {
            image: (!wire.image.is_empty()).then(|| wire.image.parse()).transpose()?,
            cpu: (wire.cpu != 0.0).then(|| Cores::new(wire.cpu)).transpose()?,
            memory: size(wire.memory_bytes)?,
            disk: size(wire.disk_bytes)?,
            egress: Egress::from_list(&wire.egress)?,
        })
    }
}
