//! Which calls travel compressed between hosts, and by which codecs.

use tutti_plan::{Coding, Collective, WireFormat};
use tutti_reduce::{Codec, DataType, Isa, Operation};

use crate::call::{Call, Meaning};

/// A shorter message stays plain in the lossless format. Its time on the wire is mostly latency.
pub const LEAST_LOSSLESS_BYTES: usize = 4 << 10;

/// The codecs of one call.
#[derive(Clone, Copy)]
pub struct Codecs {
    /// For elements of the call's type.
    pub narrow: Codec,
    /// For running results, which are f32 if the type is narrower.
    pub wide: Codec,
}

impl Codecs {
    /// There are none for the plain format, or for a type that `format` cannot carry.
    pub fn new(format: WireFormat, data_type: DataType, isa: Isa) -> Option<Self> {
        let codec = match format {
            WireFormat::Plain => return None,
            WireFormat::Lossless => Codec::lossless,
            WireFormat::Int8 => Codec::int8,
        };
        let wide_type = if data_type.widening() > 1 { DataType::F32 } else { data_type };
        Some(Self { narrow: codec(data_type, isa)?, wide: codec(wide_type, isa)? })
    }
}

/// What the cost model needs to know of `format` for `data_type`.
pub fn coding(format: WireFormat, data_type: DataType) -> Coding {
    Coding { format, element_bytes: data_type.size() as u32, exponent_bits: data_type.exponent_bits() }
}

/// Why `call` cannot travel in `format`, if it cannot.
pub fn obstacle(format: WireFormat, call: &Call) -> Option<String> {
    let Call { collective, data_type, meaning, operation, .. } = *call;
    let has_locations = meaning == Meaning::LOCATED || matches!(operation, Operation::MinLoc | Operation::MaxLoc);
    let is_sum = matches!(operation, Operation::Sum | Operation::Average | Operation::PremulSum);
    let elements = meaning.describe(data_type);
    Some(match format {
        WireFormat::Plain => return None,
        _ if has_locations => format!("{format} compression cannot take values with locations"),
        WireFormat::Lossless if !data_type.is_float() => format!("lossless compression is for floats, not {elements}"),
        WireFormat::Lossless => return None,
        WireFormat::Int8 if !format.serves(collective) => {
            "int8 compression is only for allreduce, reduce_scatter, allgather, broadcast and alltoall".into()
        }
        WireFormat::Int8 if Codecs::new(format, data_type, Isa::best()).is_none() => {
            format!("int8 compression is for f16, bf16 and f32, not {elements}")
        }
        WireFormat::Int8 if collective.reduces() && !is_sum => {
            format!("int8 compression is for sums and averages, not {operation}")
        }
        WireFormat::Int8 => return None,
    })
}

/// Why the compression that `call` asks for is refused, if it is.
pub fn refusal(call: &Call, is_reproducible: bool) -> Option<String> {
    let is_int8 = call.compression == WireFormat::Int8;
    let takes_residual = is_int8 && call.collective == Collective::Allreduce;
    if !call.residual.is_null() && !takes_residual {
        return Some("a residual is only for an allreduce with int8 compression".into());
    }
    if is_int8 && is_reproducible {
        return Some("int8 results depend on the ranks' hosts, which the `reproducible` setting forbids".into());
    }
    obstacle(call.compression, call)
}
