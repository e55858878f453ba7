//! Describes a call to the kernel: how its elements are stored, and cut into slices. Every rank cuts alike.

use bytemuck::Zeroable;
use tutti_plan::gpu::{Protocol, Slicing, Widening};
use tutti_runtime::{DataType, Operation};

use crate::layout::{Call, Storage};

/// Where a call keeps its elements in the wide type. `operation` is absent if data only moves.
///
/// The kernel scales every element that it reads in the caller's type, and divides every element that it writes in that
/// type. Only an input's own rank may scale it. The result of a hierarchy's level may be neither scaled nor divided.
/// Such data therefore travels in the wide type.
pub fn widening(data_type: DataType, operation: Option<Operation>) -> Widening {
    Widening {
        factor: operation.map_or(1, |_| data_type.widening() as usize),
        of_inputs: operation == Some(Operation::PremulSum),
        of_levels: matches!(operation, Some(Operation::PremulSum | Operation::Average)),
    }
}

impl Call {
    /// A call without buffers or lengths. `operation` is absent if data only moves.
    pub fn new(data_type: DataType, operation: Option<Operation>, protocol: Protocol) -> Self {
        use Storage::*;
        let wide_if = |wide| if wide { Wide } else { Raw };
        let forms = operation.map_or([Final; 5], |operation| {
            let Widening { of_inputs, of_levels, .. } = widening(data_type, Some(operation));
            [Raw, wide_if(of_inputs), Wide, wide_if(of_levels), Final]
        });
        Self {
            data_type: data_type as u8,
            operation: operation.unwrap_or(Operation::Sum) as u8,
            protocol: protocol as u8,
            narrow_shift: data_type.size().ilog2() as u8,
            wide_shift: (data_type.size() * widening(data_type, operation).factor).ilog2() as u8,
            forms: forms.map(|form| form as u8),
            divisor: 1,
            ..Self::zeroed()
        }
    }

    /// The same call with the channels, share and slices of `slicing`.
    pub fn sliced(self, slicing: Slicing) -> Self {
        Self { channels: slicing.channels as u32, share: slicing.share as u32, turns: slicing.slices as u32, ..self }
    }
}
