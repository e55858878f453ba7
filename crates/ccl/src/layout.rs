//! Where the ranks' blocks lie in a buffer, for the collectives that take a count for each rank.

use std::ops::Range;

use crate::{Result, invalid};

/// One rank's block of a buffer, in elements. A slice of these, one for each rank, lays the buffer out:
///
/// - as counts (`usize`), the blocks follow each other and fill the buffer exactly;
/// - as ranges (`Range<usize>`), they lie anywhere in it, and the gaps are left alone. Blocks that are written may not
///   overlap.
pub trait Block: Sized + sealed::Placed {}

impl Block for usize {}
impl Block for Range<usize> {}

mod sealed {
    use std::ops::Range;

    pub trait Placed {
        const PACKED: bool;

        /// The block's elements, given where the one before it ends.
        fn place(&self, after: usize) -> Range<usize>;
    }

    impl Placed for usize {
        const PACKED: bool = true;

        fn place(&self, after: usize) -> Range<usize> {
            // No buffer is that long, so an overflow is refused like any other wrong length.
            after..after.saturating_add(*self)
        }
    }

    impl Placed for Range<usize> {
        const PACKED: bool = false;

        fn place(&self, _: usize) -> Range<usize> {
            self.clone()
        }
    }
}

/// Blocks as the caller gave them, not yet checked.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    /// The name of the argument.
    name: &'static str,
    pub ranges: Vec<Range<usize>>,
    packed: bool,
}

impl Layout {
    pub fn new<B: Block>(name: &'static str, blocks: &[B]) -> Self {
        let mut end = 0;
        let place = |block: &B| {
            let range = block.place(end);
            end = range.end;
            range
        };
        Self { name, ranges: blocks.iter().map(place).collect(), packed: B::PACKED }
    }

    /// Checks what holds whether or not this rank has the buffer.
    pub fn check(&self, ranks: usize) -> Result<()> {
        let Self { name, ranges, .. } = self;
        if ranges.len() != ranks {
            return Err(invalid(format_args!("{name} has {} entries, but there are {ranks} ranks", ranges.len())));
        }
        match ranges.iter().enumerate().find(|(_, range)| range.start > range.end) {
            Some((rank, range)) => {
                Err(invalid(format_args!("{name}[{rank}] is {range:?}, which ends before it starts")))
            }
            None => Ok(()),
        }
    }

    /// Checks that the blocks fit the argument `buffer`, of `len` elements. The runtime refuses overlapping blocks of
    /// an output; in place, those of the input are written too.
    pub fn fit(&self, buffer: &str, len: usize, in_place: bool) -> Result<()> {
        let Self { name, ranges, packed } = self;
        let end = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        if *packed && end != len {
            return Err(invalid(format_args!("{buffer} has {len} elements, but {name} adds up to {end}")));
        }
        if end > len {
            return Err(invalid(format_args!("{buffer} has {len} elements, but {name} reaches to {end}")));
        }
        if in_place && !packed {
            let mut sorted: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).collect();
            sorted.sort_unstable_by_key(|range| range.start);
            if let Some([first, second]) = sorted.array_windows().find(|[first, second]| second.start < first.end) {
                return Err(invalid(format_args!("{name} has {first:?} and {second:?}, which overlap in {buffer}")));
            }
        }
        Ok(())
    }
}
