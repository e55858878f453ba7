//! How a call in GPU memory is cut into segments and slices. Every rank computes the same cut.
//!
//! A chunk's part of a segment is a few slices. Every thread block that takes part has a share of each slice.

use super::{GpuConfig, SLOTS, Spread};

/// Shares and chunks are multiples of this many elements where they can be, so that whole vectors move.
pub const GRAIN: usize = 32;

/// What the cut depends on, besides the links.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// The elements of the longest chunk.
    pub length: usize,
    /// The bytes of one of the caller's elements.
    pub element_bytes: usize,
    /// The bytes that an element takes in scratch memory.
    pub scratch_element_bytes: usize,
    /// The chunks of scratch memory that one segment uses.
    pub scratch_chunks: usize,
    /// How many segments are under way at once, each in another lane.
    pub in_flight: usize,
    /// The elements of a chunk that the user wants in a segment.
    pub segment: Option<usize>,
}

/// The cut of one call.
#[derive(Clone, Copy, Debug)]
pub struct Slicing {
    /// The thread blocks that take part.
    pub channels: usize,
    /// The elements that each has of a slice.
    pub share: usize,
    /// The slices of a chunk in one segment.
    pub slices: usize,
    /// How many segments there are; at least one.
    pub segments: usize,
}

impl Slicing {
    /// Returns nothing if scratch memory is too small.
    pub fn new(config: &GpuConfig, spread: Spread, sizes: Sizes) -> Option<Self> {
        let channels = spread.channels;
        let in_slot = spread.slice_bytes / sizes.element_bytes;
        let scratch_bytes = config.scratch_bytes.checked_div(sizes.scratch_chunks * sizes.in_flight);
        let in_scratch = scratch_bytes.unwrap_or(usize::MAX) / sizes.scratch_element_bytes;
        // A second slice fills the time that the first spends on its way, but so does another segment, and full slices
        // matter more. A gated kernel gets all the work it can.
        let most_slices = if config.is_gated {
            SLOTS
        } else if sizes.in_flight > 1 && in_scratch < 2 * in_slot {
            1
        } else {
            2
        };
        let asked = sizes.segment.map_or(usize::MAX, |segment| (segment / channels / most_slices).max(1));
        let most = in_slot.min(in_scratch / most_slices).min(asked);
        let grain = GRAIN.min(1 << most.checked_ilog2()?);
        let all_slices = sizes.length.div_ceil(channels * (most / grain * grain)).max(1);
        let slices = all_slices.min(most_slices);
        let segments = all_slices.div_ceil(slices);
        let share = sizes.length.div_ceil(channels * segments * slices).max(1).next_multiple_of(grain);
        Some(Self { channels, share, slices, segments })
    }

    /// The cut of `length` elements that move straight from one rank to another, as one segment.
    pub fn of_message(config: &GpuConfig, spread: Spread, length: usize, element_bytes: usize) -> Self {
        let sizes =
            Sizes { length, element_bytes, scratch_element_bytes: 1, scratch_chunks: 0, in_flight: 1, segment: None };
        let cut = Self::new(config, spread, sizes).expect("a message needs no scratch");
        Self { slices: cut.slices * cut.segments, segments: 1, ..cut }
    }
}
