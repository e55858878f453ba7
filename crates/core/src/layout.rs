//! Where the ranks' blocks lie in a buffer, for the collectives that take a count for each rank.

use std::ops::Range;

use crate::{Result, invalid};

/// Blocks as the caller gave them, in elements, not yet checked.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The name of the argument.
    name: &'static str,
    pub(crate) ranges: Vec<Range<usize>>,
    is_packed: bool,
}

impl Layout {
    /// Blocks that follow each other, and must fill the buffer.
    pub fn of_counts(name: &'static str, counts: &[usize]) -> Self {
        let mut end = 0_usize;
        let place = |&count: &usize| {
            let start = end;
            // No buffer is that long, so an overflow is refused like any other wrong length.
            end = start.saturating_add(count);
            start..end
        };
        Self { name, ranges: counts.iter().map(place).collect(), is_packed: true }
    }

    /// Blocks that lie anywhere in the buffer.
    pub fn of_ranges(name: &'static str, ranges: Vec<Range<usize>>) -> Self {
        Self { name, ranges, is_packed: false }
    }

    /// Whether a call may leave parts of the buffer alone.
    pub fn may_have_gaps(&self) -> bool {
        !self.is_packed
    }

    /// Checks what holds whether or not this rank has the buffer.
    pub(crate) fn check(&self, ranks: usize) -> Result<()> {
        let Self { name, ranges, .. } = self;
        if ranges.len() != ranks {
            return Err(invalid(format_args!("{name} has {} entries, but there are {ranks} ranks", ranges.len())));
        }
        if let Some((rank, range)) = ranges.iter().enumerate().find(|(_, range)| range.start > range.end) {
            return Err(invalid(format_args!("{name}[{rank}] is {range:?}, which ends before it starts")));
        }
        Ok(())
    }

    /// Checks that the blocks fit the argument `buffer`, of `len` elements. The runtime refuses overlapping blocks of
    /// an output; in place, those of the input are written too.
    pub(crate) fn fit(&self, buffer: &str, len: usize, is_in_place: bool) -> Result<()> {
        let Self { name, ranges, is_packed } = self;
        let end = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        if *is_packed && end != len {
            return Err(invalid(format_args!("{buffer} has {len} elements, but {name} adds up to {end}")));
        }
        if end > len {
            return Err(invalid(format_args!("{buffer} has {len} elements, but {name} reaches to {end}")));
        }
        if is_in_place && !is_packed {
            let mut sorted: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).collect();
            sorted.sort_unstable_by_key(|range| range.start);
            if let Some([first, second]) = sorted.array_windows().find(|[first, second]| second.start < first.end) {
                return Err(invalid(format_args!("{name} has {first:?} and {second:?}, which overlap in {buffer}")));
            }
        }
        Ok(())
    }

    /// The blocks in units of which `lanes` make an element. The runtime refuses a size that saturates.
    pub(crate) fn scaled(self, lanes: usize) -> Vec<Range<usize>> {
        self.ranges.into_iter().map(|it| it.start.saturating_mul(lanes)..it.end.saturating_mul(lanes)).collect()
    }
}
