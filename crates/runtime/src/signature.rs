//! What ranks must agree on about a collective, packed for comparing, publishing and stamping on messages.

use std::fmt;

use serde::{Deserialize, Serialize};
use tutti_plan::{Collective, WireFormat};
use tutti_reduce::{DataType, Operation};
use tutti_sys::hash::mix;

use crate::call::{Call, Meaning};

/// Where the fields are in a signature's `kind`. The collective comes first.
const TYPE_SHIFT: u32 = 5;
const OPERATION_SHIFT: u32 = 10;
const MEANING_SHIFT: u32 = 15;
const COMPRESSION_SHIFT: u32 = MEANING_SHIFT + Meaning::BITS;
const RESIDUAL_SHIFT: u32 = COMPRESSION_SHIFT + 2;
const ROOT_SHIFT: u32 = RESIDUAL_SHIFT + 1;

/// A call's collective, type, operation, compression, root and count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// All but the count.
    pub(crate) kind: u64,
    pub(crate) count: u64,
}

impl Signature {
    /// One that no call has.
    pub(crate) const NONE: Self = Self { kind: u64::MAX, count: 0 };

    /// That of `call`.
    #[inline(always)]
    pub fn of(call: &Call) -> Self {
        let root = (call.root as u64).min(u64::MAX >> ROOT_SHIFT);
        let kind = call.collective as u64
            | (call.data_type as u64) << TYPE_SHIFT
            | (call.operation as u64) << OPERATION_SHIFT
            | u64::from(call.meaning.0) << MEANING_SHIFT
            | (call.compression as u64) << COMPRESSION_SHIFT
            | u64::from(!call.residual.is_null()) << RESIDUAL_SHIFT
            | root << ROOT_SHIFT;
        Self { kind, count: call.count as u64 }
    }

    /// What a rank publishes about a call that has been checked, and the fingerprint that its messages carry. Both
    /// cover the counts for each rank, where all ranks know them.
    pub fn with_fingerprint(call: &Call) -> (Self, u64) {
        let signature = Self::of(call);
        let Some(blocks) = call.blocks.as_ref().filter(|_| call.collective.has_counts() && !call.has_pairwise_counts())
        else {
            return (signature, signature.hash());
        };
        let counts = blocks.of_input().iter().map(|block| block.len() as u64);
        (Self { count: counts.clone().sum(), ..signature }, counts.fold(signature.hash(), mix))
    }

    pub(crate) fn collective(self) -> Option<Collective> {
        Collective::ALL.into_iter().find(|&known| known as u8 == self.kind as u8 % 32)
    }

    /// A fingerprint, which differs if one of the fields does.
    pub fn hash(self) -> u64 {
        mix(mix(1, self.kind), self.count)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [data_type, operation] = [TYPE_SHIFT, OPERATION_SHIFT].map(|at| (self.kind >> at) as u8 % 32);
        let (Some(collective), Some(data_type), Some(operation)) = (
            self.collective(),
            DataType::ALL.into_iter().find(|&known| known as u8 == data_type),
            Operation::ALL.into_iter().find(|&known| known as u8 == operation),
        ) else {
            return out.write_str("an unknown call");
        };
        let data_type = Meaning((self.kind >> MEANING_SHIFT) as u32 % (1 << Meaning::BITS)).describe(data_type);
        match collective {
            Collective::Barrier => return out.write_str("barrier"),
            // Only pairs of ranks know the counts, or there are none.
            _ if collective.has_counts() && self.count == 0 => write!(out, "{collective}({data_type}")?,
            _ if collective.has_counts() => write!(out, "{collective}({} {data_type} in all", self.count)?,
            _ => write!(out, "{collective}({} {data_type}", self.count)?,
        }
        if collective.reduces() {
            write!(out, ", {operation}")?;
        }
        if collective.has_root() {
            write!(out, ", root {}", self.kind >> ROOT_SHIFT)?;
        }
        match WireFormat::ALL.get((self.kind >> COMPRESSION_SHIFT) as usize % 4) {
            None | Some(WireFormat::Plain) => {}
            Some(format) => write!(out, ", {format} compression")?,
        }
        if (self.kind >> RESIDUAL_SHIFT) % 2 == 1 {
            out.write_str(" with a residual")?;
        }
        out.write_str(")")
    }
}
