//! Describes a call to the kernel: how its elements are stored, and cut into slices. Every rank cuts alike.

use bytemuck::Zeroable;
use tutti_plan::gpu::{Protocol, Terms};
use tutti_runtime::{DataType, Operation};

use crate::layout::{Call, SLOTS, Storage};

/// Shares and chunks are multiples of this many elements where they can be, so that whole vectors move.
pub const GRAIN: usize = 32;

/// The bytes of a running result.
pub fn wide_size(data_type: DataType) -> usize {
    if data_type.is_float() { data_type.size().max(4) } else { data_type.size() }
}

/// What limits a slice, besides the slots.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The chunks of scratch memory that are in use at once.
    pub cells: usize,
    /// The elements of a chunk that the user wants in a tile.
    pub tile: Option<usize>,
}

impl Call {
    /// A call without buffers or lengths. `operation` is absent if data only moves.
    pub fn new(data_type: DataType, operation: Option<Operation>, protocol: Protocol) -> Self {
        use Storage::*;
        let wide_if = |wide| if wide { Wide } else { Raw };
        let forms = operation.map_or([Final; 5], |operation| {
            // Whatever is read narrow is scaled, and whatever is written narrow is divided. Only an input's own rank
            // may do the first, and neither may happen to a level's result.
            let scales = operation == Operation::PremulSum;
            [Raw, wide_if(scales), Wide, wide_if(scales || operation == Operation::Average), Final]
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
    pub fn cut(&mut self, terms: &Terms, limits: Limits) -> Option<usize> {
        let length = self.length as usize;
        let protocol = Protocol::ALL[usize::from(self.protocol)];
        let (room, channels) = terms.spread(protocol, length << self.narrow_shift, limits.tile.is_some());
        // A second turn fills the time that the first spends on its way. A gated kernel gets all the work it can.
        let most_turns = if terms.is_gated { SLOTS } else { 2 };
        let scratch = terms.scratch_bytes.checked_div(limits.cells * most_turns).unwrap_or(usize::MAX);
        let asked = limits.tile.map_or(usize::MAX, |tile| (tile / channels / most_turns).max(1));
        let most = (room.min(scratch) >> self.wide_shift).min(asked);
        let grain = GRAIN.min(1 << most.checked_ilog2()?);
        let slices = length.div_ceil(channels * (most / grain * grain)).max(1);
        let turns = slices.min(most_turns);
        let tiles = slices.div_ceil(turns);
        let share = length.div_ceil(channels * tiles * turns).max(1).next_multiple_of(grain);
        (self.channels, self.share, self.turns) = (channels as u32, share as u32, turns as u32);
        Some(tiles)
    }
}
