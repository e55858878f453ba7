//! The formats in which a transfer can travel between hosts, and their sizes.

use std::fmt;

use crate::Collective::{self, Allgather, Allreduce, Alltoall, Alltoallv, Broadcast, ReduceScatter};

/// The most times that a value may be quantised on its way from an input to a result.
pub const MOST_QUANTISATIONS: u32 = 2;

/// How the elements of a transfer travel between hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WireFormat {
    /// As they are.
    #[default]
    Plain,
    /// In fewer bytes that stand for the same bits. Links within a host stay plain.
    Lossless,
    /// As a byte each, with a scale for each block. All links of such a step are between hosts.
    ///
    /// A step that sends in this format *quantises* its result. All its destinations get the quantised values, those in
    /// its own memory too. A step whose only source is a link passes the blocks on as they are.
    Int8,
}

impl WireFormat {
    /// All formats, in the order of their numbers.
    pub const ALL: [Self; 3] = [Self::Plain, Self::Lossless, Self::Int8];

    /// The spelling used in calls, commands and messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Lossless => "lossless",
            Self::Int8 => "int8",
        }
    }

    /// Whether `collective` can travel in this format.
    pub fn serves(self, collective: Collective) -> bool {
        let has_int8 = matches!(collective.uniform(), Allreduce | ReduceScatter | Allgather | Broadcast | Alltoall);
        self != Self::Int8 || (has_int8 && collective != Alltoallv)
    }
}

impl fmt::Display for WireFormat {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

/// A format for one element type, which is what a cost model needs to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coding {
    /// The format.
    pub format: WireFormat,
    /// The bytes of an element.
    pub element_bytes: u32,
    /// The bits of its exponent.
    pub exponent_bits: u32,
}

impl Coding {
    /// No compression, whatever the type.
    pub const PLAIN: Self = Self { format: WireFormat::Plain, element_bytes: 1, exponent_bits: 0 };

    /// The bytes on the wire for each plain byte. For the lossless format, that holds for normally distributed values.
    pub fn share(self) -> f64 {
        const CODED_EXPONENT_BITS: f64 = 3.25;
        const INT8_BITS: f64 = 8.5;
        let bits = f64::from(8 * self.element_bytes);
        match self.format {
            WireFormat::Plain => 1.0,
            WireFormat::Lossless => (bits - f64::from(self.exponent_bits) + CODED_EXPONENT_BITS) / bits,
            WireFormat::Int8 => INT8_BITS / bits,
        }
    }

    /// The plain bytes a nanosecond that one core encodes or decodes.
    pub fn codec_rate(self) -> f64 {
        if self.format == WireFormat::Plain { f64::INFINITY } else { 5.0 }
    }
}
