//! Sizes, and the segment size of each collective.

use std::fmt;

use tutti_plan::Collective;

use crate::algorithms::{by_collective, pairs};
use crate::syntax::{Refusal, Syntax, canonical};

/// The bytes of the buffer that each collective handles in one pass of its schedule. By default the library decides.
///
/// Two values that give the same sizes print alike, however they were spelled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segments([u32; Collective::ALL.len()]);

pub(crate) const LARGEST: usize = 1 << 30;

/// Whether all ranks know how long every block is, as they must to cut blocks alike.
pub(crate) fn has_segments(collective: Collective) -> bool {
    !matches!(collective, Collective::Alltoallv | Collective::Barrier)
}

impl Segments {
    /// The size given for `collective`.
    pub fn bytes(&self, collective: Collective) -> Option<usize> {
        Some(self.0[collective as usize] as usize).filter(|&bytes| bytes > 0)
    }
}

impl fmt::Display for Segments {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = self.bytes(Collective::Allreduce);
        if Collective::ALL.into_iter().all(|each| !has_segments(each) || self.bytes(each) == first) {
            out.pad(&first.map_or("auto".into(), |bytes| bytes.to_string()))
        } else {
            out.pad(&pairs(|collective| self.bytes(collective)))
        }
    }
}

impl Syntax for Segments {
    type Value = Self;

    fn allowed() -> String {
        "`auto`, a size from 1 byte to 1 GiB such as `512K`, or a list of `collective:size` pairs".into()
    }

    fn parse(text: &str) -> Result<Self, Refusal> {
        let value = |text: &str| match size(text) {
            _ if canonical(text) == "auto" => Ok(0),
            Ok(bytes @ 1..=LARGEST) => Ok(bytes as u32),
            _ => Err(Refusal::NotAllowed),
        };
        let fits = |collective, bytes| match bytes {
            1.. if !has_segments(collective) => Err(format!("{collective} is never cut into segments")),
            _ => Ok(()),
        };
        by_collective(text, "size", value, fits).map(Self)
    }

    fn show(value: &Self) -> String {
        value.to_string()
    }
}

/// Bytes, such as `4096`, `64k`, `64 KiB` or `1.5M`. As in nccl-tests, every unit is a power of 1024.
pub fn size(text: &str) -> Result<usize, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let power = match unit.trim_start() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(1),
        "m" | "mb" | "mib" => Some(2),
        "g" | "gb" | "gib" => Some(3),
        "t" | "tb" | "tib" => Some(4),
        _ => None,
    };
    let (Ok(number), Some(power)) = (number.parse::<f64>(), power) else {
        return Err("give a size such as 4096, 64k, 64 KiB or 16M".into());
    };
    match number * 1024_f64.powi(power) {
        // Up to here an f64 is exact, and sums of a few sizes cannot overflow.
        bytes if bytes > (1_u64 << 50) as f64 => Err("the largest size is 1024 TiB".into()),
        bytes if bytes.fract() != 0.0 => Err(format!("that is {bytes} bytes, which is not a whole number")),
        bytes => Ok(bytes as usize),
    }
}

/// A size as [`size`] reads it, in the largest unit that divides it: `0`, `100` or `64K`.
pub fn short_size(bytes: u64) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(4) };
    format!("{}{}", bytes >> (10 * power), ["", "K", "M", "G", "T"][power])
}
