//! A step bound to memory and links, which moves one fragment at a time and never blocks.

mod across;
mod fold;
pub mod frame;
mod returning;

use fold::Stores;
use frame::{Frame, Method, Piece, Place, Port};
use tutti_sys::error::Result;
use tutti_sys::hash::mix;
use tutti_transport::copy::copy;
use tutti_transport::shm::arena::{SHORT_SLOT_BYTES, SLOT_BYTES};
use tutti_transport::shm::link::{DIRECT_BYTES, Link, Slot};
use tutti_transport::shm::ring::PAYLOAD;

use crate::diagnose;
use crate::links::{LinkId, Links, is_far, present};

/// Below this a direct read's acknowledgement costs more than the copy that it saves.
const LEAST_DIRECT_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Moving,
    /// Peers are still reading the caller's buffer, or the kernel has yet to take the last bytes.
    Settling,
    Done,
}

/// A step at work.
pub struct Transfer {
    pub sources: Box<[Port]>,
    /// The destinations in memory.
    pub destinations: Box<[Port]>,
    /// The links that are sent on, and the class of what they carry.
    pub sends: Box<[LinkId]>,
    /// How many of those, which come first, are near.
    near_sends: usize,
    pub sent_class: usize,
    /// The contiguous stretches of the current tile.
    pub pieces: Vec<Piece>,
    /// Elements moved so far.
    pub done: usize,
    total: usize,
    piece: usize,
    within: usize,
    phase: Phase,
    /// Nothing overwrites the source before the transfer is done.
    is_stable: bool,
    may_lend: bool,
    has_lent: bool,
    /// Whether any of its links is far, and whether those have been sent their header.
    crosses: bool,
    has_begun: bool,
}

impl Transfer {
    pub fn new(sources: Box<[Port]>, destinations: Box<[Port]>, mut sends: Box<[LinkId]>, sent_class: usize) -> Self {
        sends.sort_by_key(|&link| is_far(link));
        let near_sends = sends.partition_point(|&link| !is_far(link));
        let crosses = near_sends < sends.len() || sources.iter().filter_map(Port::link).any(is_far);
        let (pieces, phase) = (Vec::with_capacity(1), Phase::Done);
        Self {
            sources,
            destinations,
            sends,
            sent_class,
            pieces,
            done: 0,
            total: 0,
            piece: 0,
            within: 0,
            phase,
            is_stable: false,
            may_lend: false,
            has_lent: false,
            near_sends,
            crosses,
            has_begun: false,
        }
    }

    /// Starts on `pieces`. If `stable`, nothing overwrites the source before the transfer is done.
    #[inline]
    pub fn start(&mut self, frame: &Frame, stable: bool) {
        self.total = self.pieces.iter().map(|piece| piece.len).sum();
        (self.done, self.piece, self.within, self.phase, self.has_lent) = (0, 0, 0, Phase::Moving, false);
        (self.has_begun, self.is_stable) = (false, stable);
        self.may_lend = frame.method == Method::Direct
            && !self.crosses
            && stable
            && matches!(*self.sources, [Port { place: Place::Input | Place::Output, class }]
                if frame.format.forms[class] == frame.format.forms[self.sent_class]);
    }

    /// Counts the transfer as done, for a copy onto itself or one that was carried out by other means.
    pub fn skip(&mut self) {
        (self.done, self.phase) = (usize::MAX, Phase::Done);
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    /// The links on which it may be waiting.
    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.sources.iter().filter_map(Port::link).chain(self.sends.iter().copied())
    }

    /// Moves one fragment, up to element `limit`, if all its links allow. Says whether anything happened.
    ///
    /// # Safety
    /// The frame's buffers must be valid for all pieces.
    #[inline]
    pub unsafe fn advance(&mut self, limit: usize, frame: &Frame, links: &mut Links) -> Result<bool> {
        if self.phase == Phase::Settling {
            return Ok(self.settle(links));
        }
        // First of all, since this also sends on what a far link has staged.
        let mut has_room = true;
        for &link in &self.sends {
            has_room &= links.has_room(link, frame.depth);
        }
        let count = limit.min(self.total) - self.done;
        if !has_room || (count == 0 && self.total != 0) {
            return Ok(false);
        }
        // The length is part of the stamp, since in alltoallv only the two ends know it.
        let stamp = mix(frame.stamp, self.total as u64);
        // SAFETY: passed on from the caller.
        let moved = match if self.crosses { unsafe { self.go_straight(count, stamp, frame, links) } } else { None } {
            Some(moved) => Some(moved).filter(|&moved| moved > 0),
            // SAFETY: as above.
            None => unsafe { self.pass_fragment(count, stamp, frame, links) }?,
        };
        let Some(moved) = moved else { return Ok(false) };
        self.done += moved;
        if self.done == self.total {
            self.phase = Phase::Settling;
            self.settle(links);
        }
        Ok(true)
    }

    /// Ends the transfer if nothing that it sent still needs this rank. Says whether it has.
    #[inline(always)]
    fn settle(&mut self, links: &mut Links) -> bool {
        let mut is_settled = true;
        for &link in &self.sends[if self.has_lent { 0 } else { self.near_sends }..] {
            is_settled &= links.is_settled(link);
        }
        if is_settled {
            self.phase = Phase::Done;
        }
        is_settled
    }

    /// Moves up to `count` elements, as many as have come on every source, and returns how many that was.
    #[inline(always)]
    unsafe fn pass_fragment(
        &mut self,
        mut count: usize,
        stamp: u64,
        frame: &Frame,
        links: &mut Links,
    ) -> Result<Option<usize>> {
        let mut borrowed = false;
        for port in &self.sources {
            let Some(link) = port.link() else { continue };
            let bytes = match links.near.get_mut(link) {
                Some(near) => match near.front(&present(&links.roster).shm)? {
                    Some(fragment) if fragment.stamp != stamp => {
                        return Err(diagnose::stray_message(present(&links.roster), near.peer, self.total, None));
                    }
                    fragment => fragment.inspect(|it| borrowed |= it.is_borrowed()).map(|it| it.bytes),
                },
                None => self.far_bytes(link, port.class, stamp, frame, links),
            };
            let Some(bytes) = bytes else { return Ok(None) };
            count = count.min(bytes >> frame.format.shifts[port.class]);
        }

        let mut must_mark = frame.method == Method::Returned;
        // SAFETY: the caller vouches for the frame, and each source has `count` elements.
        if must_mark && let Some(folded) = unsafe { self.fold_and_mark(count, frame, links) } {
            (count, must_mark) = (folded, false);
        } else if self.sends.is_empty() {
            count = count.min(DIRECT_BYTES >> frame.format.shifts[Port::OUTPUT.class]);
            // SAFETY: as above.
            if !unsafe { self.fold_guarded(count, None, borrowed, frame, links) }? {
                return Ok(None);
            }
        } else if let Some(lent) = self.may_lend.then(|| self.lend(count, stamp, frame, links)).flatten() {
            count = lent;
        } else {
            // SAFETY: as above.
            let Some(sent) = (unsafe { self.send(count, stamp, borrowed, frame, links) })? else { return Ok(None) };
            count = sent;
        }
        if must_mark {
            // SAFETY: those elements have been folded.
            unsafe { self.mark_sources(count, frame, links) };
        }
        for port in &self.sources {
            if let Some(link) = port.link() {
                links.consume(link, count << frame.format.shifts[port.class]);
            }
        }
        Ok(Some(count))
    }

    /// Offers the peers up to `count` elements where they lie, if they can read them there.
    fn lend(&mut self, count: usize, stamp: u64, frame: &Frame, links: &mut Links) -> Option<usize> {
        let (piece, port, roster) = (self.pieces.get(self.piece)?, self.sources[0], present(&links.roster));
        let shift = frame.format.shifts[port.class];
        let count = count.min(piece.len - self.within).min(DIRECT_BYTES >> shift);
        if count << shift < LEAST_DIRECT_BYTES {
            return None;
        }
        let data = frame.address(port, &piece.read, self.within);
        let offset = if roster.shm.one_process { None } else { roster.shm.memory.heap.locate(data, count << shift) };
        let is_private = !roster.shm.one_process && offset.is_none();
        let is_readable = || {
            roster.origin.single_copy_obstacle.is_none()
                && self.sends.iter().all(|&link| links.near[link].is_readable())
        };
        // A fold would need a second pass over what the kernel copied, which never measured faster than a slot.
        if is_private && (frame.format.kernel.is_some() || !is_readable()) {
            self.may_lend = false;
            return None;
        }
        links.has_lent_private |= is_private;
        self.sends.iter().for_each(|&link| links.near[link].send_direct(data, offset, count << shift, stamp));
        self.has_lent = true;
        self.step_over(count);
        Some(count)
    }

    /// Folds up to `count` elements into a cell, a slot or a stage and sends them, unless it is better to wait for a
    /// slot.
    #[inline]
    unsafe fn send(
        &mut self,
        count: usize,
        stamp: u64,
        borrowed: bool,
        frame: &Frame,
        links: &mut Links,
    ) -> Result<Option<usize>> {
        let (shift, readers) = (frame.format.shifts[self.sent_class], self.near_sends);
        let mut slot: Option<Slot> = None;
        let (room, capacity) = match links.near.get_mut(self.sends[0]) {
            Some(first) if count > PAYLOAD >> shift => {
                let capacity = if self.crosses { SHORT_SLOT_BYTES } else { SLOT_BYTES };
                let resting = frame.resting_slots(capacity.min(self.total << shift));
                slot = first.claim(&present(&links.roster).shm, readers, frame.depth, resting);
                // All slots may be held by calls that peers have not reached. Cells are slow, but always there.
                if slot.is_none() && !first.has_room(1) {
                    return Ok(None);
                }
                slot.map_or((first.payload(), PAYLOAD), |slot| (slot.data, capacity))
            }
            Some(first) => (first.payload(), PAYLOAD),
            None => self.far_room(count << shift, stamp, frame, links),
        };
        let count = count.min(capacity >> shift);
        let stores = match slot {
            Some(_) if frame.method == Method::Streamed => Stores::Streamed,
            Some(slot) if slot.is_cold => Stores::Cold,
            _ => Stores::Plain,
        };
        // SAFETY: the room holds `count` elements, and is ours until it is sent.
        if !unsafe { self.fold_guarded(count, Some((room, stores)), borrowed, frame, links) }? {
            slot.into_iter().for_each(Link::unclaim);
            return Ok(None);
        }
        if readers < self.sends.len() {
            // SAFETY: it has just been filled, and no near peer has been told of it yet.
            unsafe { self.send_far(room, count << shift, stamp, frame, links) };
        }
        for (at, &link) in self.sends[..readers].iter().enumerate() {
            let link = &mut links.near[link];
            match slot {
                Some(slot) => link.send_slot(slot, readers, count << shift, stamp),
                None => {
                    if at > 0 {
                        // SAFETY: both are payloads, and only this rank ever writes the first.
                        unsafe { copy(room, link.payload(), count << shift) };
                    }
                    link.send_inline(count << shift, stamp);
                }
            }
        }
        if stores == Stores::Cold && frame.method == Method::Cached && self.done + count == self.total && !self.crosses
        {
            links.near[self.sends[0]].prepare_cold(&present(&links.roster).shm, SLOT_BYTES.min(self.total << shift));
        }
        Ok(Some(count))
    }

    #[inline(always)]
    fn step_over(&mut self, count: usize) {
        self.within += count;
        if self.within == self.pieces[self.piece].len {
            (self.piece, self.within) = (self.piece + 1, 0);
        }
    }
}
