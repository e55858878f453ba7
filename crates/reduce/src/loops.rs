//! The loops over memory, written once for every rule and block.
//!
//! All of it is inlined into the entry points in [`crate::target`], and so compiled for their instruction sets. Every
//! function needs the instruction set of its block, and pointers that are valid for the elements it is told to cover.

use std::marker::PhantomData;
use std::num::NonZeroU32;

use crate::block::{Block, Twice, read_prefix, write_prefix};
use crate::format::Format;
use crate::operands::{Destination, Factors, Source};
use crate::rule::{Lane, Rule};

/// Four units: enough to hide the loop over sources, and at most eight accumulators, half of AVX2's registers.
pub(crate) type Body<Unit> = Twice<Twice<Unit>>;

/// Stops the compiler from unrolling the loop that calls it, at the cost of no instruction. A loop over operands has
/// few rounds, so unrolling it only adds code to compile and branches to pass.
#[inline(always)]
fn keep_rolled() {
    std::hint::black_box(());
}

/// For a window that is as long as its block.
pub(crate) const WHOLE: usize = usize::MAX;

/// The first `LIMIT` elements of block `B`, at most, under rule `R`.
pub(crate) struct Window<R, B, const LIMIT: usize = WHOLE>(PhantomData<(R, B)>);

impl<R: Rule, B: Block<Lane = Lane<R>>, const LIMIT: usize> Window<R, B, LIMIT> {
    const COUNT: usize = if LIMIT < B::COUNT { LIMIT } else { B::COUNT };
    const NARROW: usize = size_of::<<R::Format as Format>::Narrow>();
    const WIDE: usize = size_of::<Lane<R>>();

    /// # Safety
    /// Every operand must be valid for the elements that are named, and the processor must have the instructions in
    /// use.
    #[inline(always)]
    unsafe fn load_narrow(data: *const u8, at: usize) -> B {
        // SAFETY: the caller vouches for the instruction set and the elements.
        unsafe { B::from_narrow(read_prefix(data.add(at * Self::NARROW), Self::COUNT * Self::NARROW)) }
    }

    /// # Safety
    /// Every operand must be valid for the elements that are named, and the processor must have the instructions in
    /// use.
    #[inline(always)]
    unsafe fn store_narrow(data: *mut u8, at: usize, narrow: B::Narrow) {
        // SAFETY: the caller vouches for the elements.
        unsafe { write_prefix(data.add(at * Self::NARROW), narrow, Self::COUNT * Self::NARROW) }
    }

    /// # Safety
    /// Every operand must be valid for the elements that are named, and the processor must have the instructions in
    /// use.
    #[inline(always)]
    unsafe fn load(data: *const u8, wide: bool, at: usize, scale: Lane<R>) -> B {
        // SAFETY: the caller vouches for the instruction set and the elements.
        unsafe {
            if wide {
                B::from_wide(read_prefix(data.add(at * Self::WIDE), Self::COUNT * Self::WIDE))
            } else {
                Self::load_narrow(data, at).map(
                    #[inline(always)]
                    move |input| R::prepare(input, scale),
                )
            }
        }
    }

    /// # Safety
    /// The processor must have the instructions of the vector type.
    #[inline(always)]
    unsafe fn round(mut block: B) -> B::Narrow {
        // SAFETY: the caller vouches for the instruction set.
        unsafe {
            match block.has_nan() {
                Some(false) => {}
                Some(true) => {
                    std::hint::cold_path();
                    block = block.map(R::Format::canonical);
                }
                None => block = block.map(R::Format::canonical),
            }
            block.to_narrow()
        }
    }

    /// Folds as many whole windows as fit between `at` and `end`, and says where it stopped. Without `MIXED`, it takes
    /// every operand as narrow.
    ///
    /// # Safety
    /// Every operand must be valid for the elements that are named, and the processor must have the instructions in
    /// use.
    #[inline(always)]
    pub(crate) unsafe fn fold<const MIXED: bool>(job: &Fold<'_, R>, mut at: usize, end: usize) -> usize {
        let Fold { first, rest, destinations, scale, divisor } = *job;
        let is_wide = |wide: bool| const { MIXED && Fold::<R>::WIDTH_MATTERS } && wide;
        while end - at >= Self::COUNT {
            // SAFETY: the window ends at or before `end`. All of it is loaded before any of it is stored.
            unsafe {
                let mut block = Self::load(first.data, is_wide(first.wide), at, scale);
                for source in rest {
                    keep_rolled();
                    block = block.zip(Self::load(source.data, is_wide(source.wide), at, scale), R::combine);
                }
                let mut any_narrow = !is_wide(true);
                for destination in destinations {
                    keep_rolled();
                    if is_wide(destination.wide) {
                        write_prefix(destination.data.add(at * Self::WIDE), block.to_wide(), Self::COUNT * Self::WIDE);
                    } else {
                        any_narrow = true;
                    }
                }
                if any_narrow {
                    let narrow = Self::round(block.map(
                        #[inline(always)]
                        move |result| R::finish(result, divisor),
                    ));
                    for destination in destinations.iter().filter(|destination| !is_wide(destination.wide)) {
                        keep_rolled();
                        Self::store_narrow(destination.data, at, narrow);
                    }
                }
            }
            at += Self::COUNT;
        }
        at
    }

    /// # Safety
    /// Every operand must be valid for the elements that are named, and the processor must have the instructions in
    /// use.
    #[inline(always)]
    unsafe fn combine(pair: Pair, at: usize) -> B::Narrow {
        // SAFETY: the caller vouches for the instruction set and the elements.
        unsafe { Self::round(Self::load_narrow(pair.a, at).zip(Self::load_narrow(pair.b, at), R::combine)) }
    }

    /// Combines as many whole windows as fit between `at` and `end`, and says where it stopped.
    ///
    /// # Safety
    /// Every operand must be valid for the elements that are named, and the processor must have the instructions in
    /// use.
    #[inline(always)]
    pub(crate) unsafe fn pair(pair: Pair, mut at: usize, end: usize) -> usize {
        let stop = end - (end - at) % Self::COUNT;
        while at != stop {
            // SAFETY: the window ends at or before `end`.
            unsafe { Self::store_narrow(pair.out, at, Self::combine(pair, at)) };
            at += Self::COUNT;
        }
        at
    }

    /// Combines from one to two windows' worth of elements with no loop, by letting the windows overlap.
    ///
    /// # Safety
    /// Every operand must be valid for the elements that are named, and the processor must have the instructions in
    /// use.
    #[inline(always)]
    unsafe fn pair_ends(pair: Pair, count: usize) {
        let last = count - Self::COUNT;
        // SAFETY: both windows lie within `count`. Both are loaded before either is stored, as `out` may be an input.
        unsafe {
            let head = Self::combine(pair, 0);
            let tail = Self::combine(pair, last);
            Self::store_narrow(pair.out, 0, head);
            Self::store_narrow(pair.out, last, tail);
        }
    }
}

/// The operands of a fold, with what is the same for every window worked out.
pub(crate) struct Fold<'a, R: Rule> {
    first: Source,
    rest: &'a [Source],
    destinations: &'a [Destination],
    scale: Lane<R>,
    divisor: NonZeroU32,
}

impl<'a, R: Rule> Fold<'a, R> {
    /// Otherwise a finished result differs from a running one only in its NaNs, and can serve as one.
    const WIDTH_MATTERS: bool = R::USES_FACTORS || size_of::<Lane<R>>() != size_of::<<R::Format as Format>::Narrow>();

    #[inline(always)]
    pub(crate) fn new(sources: &'a [Source], destinations: &'a [Destination], factors: &Factors) -> Self {
        let (&first, rest) = sources.split_first().expect("a fold needs a source");
        let size = size_of::<<R::Format as Format>::Narrow>();
        let scale = factors.scale.to_ne_bytes();
        let scale = if cfg!(target_endian = "little") { &scale[..size] } else { &scale[scale.len() - size..] };
        Self {
            first,
            rest,
            destinations,
            scale: R::Format::widen(bytemuck::pod_read_unaligned(scale)),
            divisor: NonZeroU32::new(factors.divisor).unwrap_or(NonZeroU32::MIN),
        }
    }

    /// Folds as many long blocks as fit between `at` and `end`, and says where it stopped.
    ///
    /// # Safety
    /// Every operand must be valid for the elements that are named, and the processor must have the instructions in
    /// use.
    #[inline(always)]
    pub(crate) unsafe fn bulk<Unit: Block<Lane = Lane<R>>>(&self, at: usize, end: usize) -> usize {
        if end - at < Body::<Unit>::COUNT {
            return at;
        }
        let wide_source = || self.first.wide || self.rest.iter().any(|source| source.wide);
        // SAFETY: the caller vouches for the instruction set and the elements.
        unsafe {
            if const { Self::WIDTH_MATTERS } && (wide_source() || self.destinations.iter().any(|it| it.wide)) {
                // Choosing how to load holds a whole block beside the accumulators, so a full body would spill.
                Window::<R, Twice<Unit>>::fold::<true>(self, at, end)
            } else {
                Window::<R, Body<Unit>>::fold::<false>(self, at, end)
            }
        }
    }
}

/// The operands of a reduction of two narrow inputs.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    pub out: *mut u8,
    pub a: *const u8,
    pub b: *const u8,
}

/// Combines any number of elements: in bodies if there are many, and otherwise in the least part of `Unit`
/// that covers them from both ends.
///
/// # Safety
/// Every operand must be valid for the elements that are named, and the processor must have the instructions in use.
#[inline(always)]
pub(crate) unsafe fn pair<R: Rule, Unit: Block<Lane = Lane<R>>>(pair: Pair, count: usize) {
    const { assert!(Unit::COUNT <= 32, "a longer unit needs a longer window below") };
    // SAFETY: each branch's condition keeps its windows within `count`.
    unsafe {
        if count > 2 * Unit::COUNT {
            // The last unit overlaps the others, so it is read before they are written.
            let last = count - Unit::COUNT;
            let tail = Window::<R, Unit>::combine(pair, last);
            let at = Window::<R, Body<Unit>>::pair(pair, 0, count);
            Window::<R, Unit>::pair(pair, at, count);
            Window::<R, Unit>::store_narrow(pair.out, last, tail);
        } else if count >= Unit::COUNT {
            Window::<R, Unit>::pair_ends(pair, count);
        } else if const { Unit::COUNT > 16 } && count >= 16 {
            Window::<R, Unit, 16>::pair_ends(pair, count);
        } else if const { Unit::COUNT > 8 } && count >= 8 {
            Window::<R, Unit, 8>::pair_ends(pair, count);
        } else if const { Unit::COUNT > 4 } && count >= 4 {
            Window::<R, Unit, 4>::pair_ends(pair, count);
        } else if const { Unit::COUNT > 2 } && count >= 2 {
            Window::<R, Unit, 2>::pair_ends(pair, count);
        } else if count == 1 {
            Window::<R, Unit, 1>::pair(pair, 0, 1);
        }
    }
}
