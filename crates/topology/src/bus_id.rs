//! The address of a PCI function.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// It prints as sysfs spells it, `0000:3b:00.0`, and also reads NVML's `00000000:3B:00.0` and lspci's `3b:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct BusId {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl BusId {
    pub(crate) fn read(text: &str) -> Option<Self> {
        let (rest, function) = text.trim().rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.rsplit_once(':').unwrap_or(("0", rest));
        let [bus, device, function] = [bus, device, function].map(|field| u8::from_str_radix(field, 16).ok());
        Some(Self { domain: u32::from_str_radix(domain, 16).ok()?, bus: bus?, device: device?, function: function? })
    }
}

impl FromStr for BusId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::read(text).ok_or_else(|| Error::Input(format!("{text:?} is not a PCI bus id, such as 0000:3b:00.0")))
    }
}

impl TryFrom<String> for BusId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<BusId> for String {
    fn from(BusId { domain, bus, device, function }: BusId) -> Self {
        format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

impl fmt::Display for BusId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&String::from(*self))
    }
}
