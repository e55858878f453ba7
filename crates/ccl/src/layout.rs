//! The two ways to say where the ranks' blocks lie in a buffer.

use std::ops::Range;

/// One rank's block of a buffer, in elements. A slice of these, one for each rank, lays the buffer out:
///
/// - as counts (`usize`), the blocks follow each other and fill the buffer exactly;
/// - as ranges (`Range<usize>`), they lie anywhere in it, and the gaps are left alone. Blocks that are written may not
///   overlap.
pub trait Block: Sized + sealed::Placed {}

impl Block for usize {}
impl Block for Range<usize> {}

/// The blocks of the argument `name`.
pub(crate) fn layout<B: Block>(name: &'static str, blocks: &[B]) -> Option<tutti_core::Layout> {
    Some(B::layout(name, blocks))
}

mod sealed {
    use std::ops::Range;

    use tutti_core::Layout;

    pub trait Placed: Sized {
        fn layout(name: &'static str, blocks: &[Self]) -> Layout;
    }

    impl Placed for usize {
        fn layout(name: &'static str, counts: &[Self]) -> Layout {
            Layout::of_counts(name, counts)
        }
    }

    impl Placed for Range<usize> {
        fn layout(name: &'static str, ranges: &[Self]) -> Layout {
            Layout::of_ranges(name, ranges.to_vec())
        }
    }
}
