//! The loops over memory, written once for every rule and block.
//!
//! All of it is inlined into the entry points in [`crate::target`], and so compiled for their instruction sets. Every
//! function needs the instruction set of its block, and pointers that are valid for the elements it is told to cover.

use std::marker::PhantomData;
use std::num::NonZeroU32;

use crate::block::{Block, read_prefix, write_prefix};
use crate::format::Format;
use crate::kernel::{Destination, Factors, Source};
use crate::rule::{Lane, Rule};

/// For a window that is as long as its block.
pub(crate) const WHOLE: usize = usize::MAX;

/// The first `LIMIT` elements of block `B`, at most, under rule `R`.
pub(crate) struct Window<R, B, const LIMIT: usize = WHOLE>(PhantomData<(R, B)>);

impl<R: Rule, B: Block<Lane = Lane<R>>, const LIMIT: usize> Window<R, B, LIMIT> {
    const COUNT: usize = if LIMIT < B::COUNT { LIMIT } else { B::COUNT };
    const NARROW: usize = size_of::<<R::Format as Format>::Narrow>();
    const WIDE: usize = size_of::<Lane<R>>();

    #[inline(always)]
    unsafe fn load_narrow(data: *const u8, at: usize) -> B {
        // SAFETY: the caller vouches for the instruction set and the elements.
        unsafe { B::from_narrow(read_prefix(data.add(at * Self::NARROW), Self::COUNT * Self::NARROW)) }
    }

    #[inline(always)]
    unsafe fn store_narrow(data: *mut u8, at: usize, narrow: B::Narrow) {
        // SAFETY: the caller vouches for the elements.
        unsafe { write_prefix(data.add(at * Self::NARROW), narrow, Self::COUNT * Self::NARROW) }
    }

    #[inline(always)]
    unsafe fn load(source: &Source, at: usize, scale: Lane<R>) -> B {
        // SAFETY: the caller vouches for the instruction set and the elements.
        unsafe {
            if source.wide {
                B::from_wide(read_prefix(source.data.add(at * Self::WIDE), Self::COUNT * Self::WIDE))
            } else {
                Self::load_narrow(source.data, at).map(
                    #[inline(always)]
                    move |input| R::prepare(input, scale),
                )
            }
        }
    }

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

    /// Folds as many whole windows as fit between `at` and `end`, and says where it stopped.
    #[inline(always)]
    pub(crate) unsafe fn fold(job: &Fold<'_, R>, mut at: usize, end: usize) -> usize {
        let Fold { first, rest, destinations, scale, divisor, any_wide, any_narrow } = *job;
        while end - at >= Self::COUNT {
            // SAFETY: the window ends at or before `end`. All of it is loaded before any of it is stored.
            unsafe {
                let mut block = Self::load(&first, at, scale);
                for source in rest {
                    block = block.zip(Self::load(source, at, scale), R::combine);
                }
                if any_wide {
                    let wide = block.to_wide();
                    for destination in destinations.iter().filter(|destination| destination.wide) {
                        write_prefix(destination.data.add(at * Self::WIDE), wide, Self::COUNT * Self::WIDE);
                    }
                }
                if any_narrow {
                    let narrow = Self::round(block.map(
                        #[inline(always)]
                        move |result| R::finish(result, divisor),
                    ));
                    for destination in destinations.iter().filter(|destination| !destination.wide) {
                        Self::store_narrow(destination.data, at, narrow);
                    }
                }
            }
            at += Self::COUNT;
        }
        at
    }

    #[inline(always)]
    unsafe fn combine(pair: Pair, at: usize) -> B::Narrow {
        // SAFETY: the caller vouches for the instruction set and the elements.
        unsafe { Self::round(Self::load_narrow(pair.a, at).zip(Self::load_narrow(pair.b, at), R::combine)) }
    }

    /// Combines as many whole windows as fit between `at` and `end`, and says where it stopped.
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
    #[inline(always)]
    unsafe fn pair_ends(pair: Pair, count: usize) {
        let last = count - Self::COUNT;
        // SAFETY: both windows lie within `count`. Both are loaded before either is stored, as `out` may be an input.
        unsafe {
            let (head, tail) = (Self::combine(pair, 0), Self::combine(pair, last));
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
    any_wide: bool,
    any_narrow: bool,
}

impl<'a, R: Rule> Fold<'a, R> {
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
            any_wide: destinations.iter().any(|destination| destination.wide),
            any_narrow: destinations.iter().any(|destination| !destination.wide),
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

/// Combines any number of elements: in blocks of `Body` if there are many, and otherwise in the least part of `Unit`
/// that covers them from both ends.
#[inline(always)]
pub(crate) unsafe fn pair<R: Rule, Body, Unit>(pair: Pair, count: usize)
where
    Body: Block<Lane = Lane<R>>,
    Unit: Block<Lane = Lane<R>>,
{
    const { assert!(Unit::COUNT <= 32, "a longer unit needs a longer window below") };
    // SAFETY: each branch's condition keeps its windows within `count`.
    unsafe {
        if count > 2 * Unit::COUNT {
            // The last unit overlaps the others, so it is read before they are written.
            let last = count - Unit::COUNT;
            let tail = Window::<R, Unit>::combine(pair, last);
            let at = Window::<R, Body>::pair(pair, 0, count);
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
