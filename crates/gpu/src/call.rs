//! Describes a call to the kernel: how its elements are stored, and cut into slices. Every rank cuts alike.

use bytemuck::Zeroable;
use tutti_plan::gpu::{Protocol, Spread, Terms, Widening};
use tutti_runtime::{DataType, Operation};

use crate::layout::{Call, SLOTS, Storage};

/// Shares and chunks are multiples of this many elements where they can be, so that whole vectors move.
pub const GRAIN: usize = 32;

/// The bytes of a running result.
fn wide_size(data_type: DataType) -> usize {
    if data_type.is_float() { data_type.size().max(4) } else { data_type.size() }
}

/// `operation` is absent if data only moves.
///
/// Whatever is read narrow is scaled, and whatever is written narrow is divided. Only an input's own rank may do the
/// first, and neither may happen to a level's result.
pub fn widening(data_type: DataType, operation: Option<Operation>) -> Widening {
    Widening {
        factor: operation.map_or(1, |_| wide_size(data_type) / data_type.size()),
        of_inputs: operation == Some(Operation::PremulSum),
        of_levels: matches!(operation, Some(Operation::PremulSum | Operation::Average)),
    }
}

/// What limits a slice, besides the slots.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The chunks of scratch memory that are in use at once.
    pub cells: usize,
    /// Several tiles are under way at once, each in another lane.
    pub overlaps: bool,
    /// The elements of a chunk that the user wants in a tile.
    pub tile: Option<usize>,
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
            wide_shift: operation.map_or(data_type.size(), |_| wide_size(data_type)).ilog2() as u8,
            forms: forms.map(|form| form as u8),
            divisor: 1,
            ..Self::zeroed()
        }
    }

    /// Sets the channels, share and turns for chunks of `self.length` elements, and returns the number of tiles.
    /// Returns nothing if scratch memory is too small.
    pub fn cut(&mut self, terms: &Terms, spread: Spread, limits: Limits) -> Option<usize> {
        let length = self.length as usize;
        let channels = spread.channels;
        let in_slot = spread.slice_bytes >> self.narrow_shift;
        let in_scratch = terms.scratch_bytes.checked_div(limits.cells).unwrap_or(usize::MAX) >> self.scratch_shift;
        // A second turn fills the time that the first spends on its way, but so does another tile, and full slices
        // matter more. A gated kernel gets all the work it can.
        let most_turns = match () {
            () if terms.is_gated => SLOTS,
            () if limits.overlaps && in_scratch < 2 * in_slot => 1,
            () => 2,
        };
        let asked = limits.tile.map_or(usize::MAX, |tile| (tile / channels / most_turns).max(1));
        let most = in_slot.min(in_scratch / most_turns).min(asked);
        let grain = GRAIN.min(1 << most.checked_ilog2()?);
        let slices = length.div_ceil(channels * (most / grain * grain)).max(1);
        let turns = slices.min(most_turns);
        let tiles = slices.div_ceil(turns);
        self.channels = channels as u32;
        self.share = length.div_ceil(channels * tiles * turns).max(1).next_multiple_of(grain) as u32;
        self.turns = turns as u32;
        Some(tiles)
    }
}
