//! The part of a transfer that touches data: it copies or reduces one fragment.

use std::mem::MaybeUninit;

use tutti_reduce::{Destination, Kernel, Source, copy_streaming};
use tutti_sys::error::Result;
use tutti_transport::copy::{copy_into, copy_out};
use tutti_transport::shm::link::{Link, Storage};

use super::Transfer;
use super::context::{BoundOperand, CallContext};
use crate::diagnose;
use crate::links::{LinkId, Links, present};

/// How much of a result is gathered in cache before it is streamed out, which ends with a fence.
const STAGE_BYTES: usize = 16 << 10;

/// How a copy writes its destination.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stores {
    Plain,
    /// To lines that are in another core's cache.
    Cold,
    Streamed,
}

impl Transfer {
    /// Folds, and if a source is `borrowed` from a peer's buffer, makes sure that its owner has not withdrawn it.
    /// Returns false if the kernel would not read that buffer. The source then brings the same elements another way.
    ///
    /// # Safety
    /// The context's buffers must be valid for all pieces, and every source link must hold the elements that are taken.
    #[inline(always)]
    pub(super) unsafe fn fold_guarded(
        &mut self,
        count: usize,
        room: Option<(*mut u8, Stores)>,
        borrowed: bool,
        context: &CallContext,
        links: &mut Links,
    ) -> Result<bool> {
        // SAFETY: passed on from the caller.
        unsafe {
            if borrowed {
                self.fold_borrowed(count, room, context, links)
            } else {
                Ok(self.fold(count, room, context, links))
            }
        }
    }

    /// # Safety
    /// The context's buffers must be valid for all pieces, and every source link must hold the elements that are taken.
    #[inline(never)]
    unsafe fn fold_borrowed(
        &mut self,
        count: usize,
        room: Option<(*mut u8, Stores)>,
        context: &CallContext,
        links: &mut Links,
    ) -> Result<bool> {
        let in_thread = |links: &Links, link: LinkId| {
            links.intra_node.get(link).is_some_and(|link| matches!(link.fragment().storage, Storage::Thread))
        };
        let threads = self.sources.iter().filter_map(BoundOperand::link).filter(|&link| in_thread(links, link));
        let wanted = threads.clone().count();
        let pinned = threads.take_while(|&link| links.intra_node[link].presence.buffers.pin()).count();
        // SAFETY: passed on from the caller; buffers of threads are pinned, and other processes' stay mapped.
        if pinned == wanted && !unsafe { self.fold(count, room, context, links) } {
            // Its only source is in another process, so nothing is pinned.
            return Ok(false);
        }
        let sources = self.sources.iter().filter_map(BoundOperand::link);
        sources
            .clone()
            .filter(|&link| in_thread(links, link))
            .take(pinned)
            .for_each(|link| links.intra_node[link].presence.buffers.unpin());

        let lenders = sources.filter_map(|link| links.intra_node.get(link));
        let mut lenders = lenders.filter(|link| link.fragment().is_borrowed());
        let withdrawn = lenders.find(|link| link.presence.buffers.was_withdrawn_during_read());
        withdrawn.and_then(|link| diagnose::lost(present(&links.group).lender(link.peer))).map_or(Ok(true), Err)
    }

    /// Folds the next `count` elements into the destinations in memory, and into `room` if that is given.
    ///
    /// # Safety
    /// The context's buffers must be valid for all pieces, and every source link must hold the elements that are taken.
    #[inline]
    unsafe fn fold(
        &mut self,
        count: usize,
        room: Option<(*mut u8, Stores)>,
        context: &CallContext,
        links: &mut Links,
    ) -> bool {
        let format = &context.format;
        let mut at = 0;
        let start = (self.piece, self.within);
        // A fold in place has just read the lines that it writes.
        let streams_output = context.streams_output && !(context.is_in_place && format.kernel.is_some());
        while at < count {
            let piece = &self.pieces[self.piece];
            let within = self.within;
            let len = (piece.len - within).min(count - at);
            let locate = |links: &Links, operand: &BoundOperand| match operand.link() {
                Some(link) => links.data(link).wrapping_add(at << format.shifts[operand.class]),
                None => context.address(*operand, &piece.read, within).cast_const(),
            };
            let sent = room.map(|(room, stores)| {
                (room.wrapping_add(at << format.shifts[self.sent_class]), self.sent_class, stores)
            });
            let kept = self.destinations.iter().map(|operand| {
                (
                    context.address(*operand, &piece.written, within),
                    operand.class,
                    if streams_output && *operand == BoundOperand::OUTPUT { Stores::Streamed } else { Stores::Plain },
                )
            });
            links.destinations.clear();

            if let [operand] = *self.sources {
                let mut from = locate(links, &operand);
                let bytes = len << format.shifts[operand.class];
                let is_private = |link: &Link| matches!(link.fragment().storage, Storage::Private);
                let mut private = operand.link().filter(|&link| links.intra_node.get(link).is_some_and(is_private));
                let is_receive = operand.link().is_some() && !self.crosses && room.is_none();
                for (to, class, stores) in sent.into_iter().chain(kept) {
                    if format.forms[class] != format.forms[operand.class] {
                        links.destinations.push(Destination { data: to, wide: format.is_wide(class) });
                    } else if let Some(link) = private.take() {
                        // SAFETY: the destination has room for these bytes.
                        if unsafe { links.intra_node[link].process.read(to, from.addr(), bytes) }.is_err() {
                            links.intra_node[link].ask_for_copies();
                            (self.piece, self.within) = start;
                            return false;
                        }
                        from = to;
                    } else if stores == Stores::Streamed && from != to {
                        // SAFETY: both have these bytes, and operands are either the same memory or apart.
                        unsafe { copy_streaming(to, from, bytes) };
                    } else if is_receive && from != to {
                        // SAFETY: as above.
                        unsafe { copy_out(from, to, bytes, context.is_large) };
                    } else if from != to {
                        // SAFETY: as above.
                        unsafe { copy_into(from, to, bytes, stores == Stores::Cold) };
                    }
                }
            } else {
                let all = sent.into_iter().chain(kept);
                all.for_each(|(data, class, _)| {
                    links.destinations.push(Destination { data, wide: format.is_wide(class) })
                });
            }

            if let (Some(kernel), false) = (&format.kernel, links.destinations.is_empty()) {
                links.sources.clear();
                for operand in &self.sources {
                    links.sources.push(Source { data: locate(links, operand), wide: format.is_wide(operand.class) });
                }
                // SAFETY: every operand has `len` elements of its width.
                unsafe {
                    if streams_output && room.is_none() && *self.destinations == [BoundOperand::OUTPUT] {
                        reduce_streaming(kernel, &mut links.sources, links.destinations[0].data, len, context);
                    } else {
                        reduce(kernel, &links.sources, &links.destinations, len, context);
                    }
                }
            }
            self.step_over(len);
            at += len;
        }
        true
    }
}

/// Folds `count` elements by the quickest routine that fits.
///
/// # Safety
/// As for [`Kernel::fold`].
#[inline(always)]
unsafe fn reduce(
    kernel: &Kernel,
    sources: &[Source],
    destinations: &[Destination],
    count: usize,
    context: &CallContext,
) {
    // SAFETY: passed on from the caller.
    unsafe {
        match (sources, destinations, kernel.pair()) {
            ([a, b], [out], Some(pair)) if !(a.wide || b.wide || out.wide) => pair(out.data, a.data, b.data, count),
            _ => kernel.fold(sources, destinations, count, &context.factors),
        }
    }
}

/// Folds `count` elements into finished results at `output`, past the cache. Leaves `sources` at their ends.
///
/// # Safety
/// As for [`Kernel::fold`].
#[inline(never)]
unsafe fn reduce_streaming(
    kernel: &Kernel,
    sources: &mut [Source],
    output: *mut u8,
    count: usize,
    context: &CallContext,
) {
    #[repr(align(64))]
    struct Stage(#[allow(dead_code, reason = "used through pointers")] [u8; STAGE_BYTES]);
    let mut stage = MaybeUninit::<Stage>::uninit();
    let staged = Destination { data: stage.as_mut_ptr().cast(), wide: false };
    let size = kernel.element_size();
    for at in (0..count).step_by(STAGE_BYTES / size) {
        let len = (count - at).min(STAGE_BYTES / size);
        // SAFETY: the caller vouches for the operands, and the stage holds `len` elements.
        unsafe {
            reduce(kernel, sources, &[staged], len, context);
            copy_streaming(output.add(at * size), staged.data, len * size);
        }
        for source in &mut *sources {
            source.data = source.data.wrapping_add(len * if source.wide { kernel.wide_size() } else { size });
        }
    }
}
