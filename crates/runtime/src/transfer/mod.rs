//! A step bound to memory and links, which moves one fragment at a time and never blocks.
//!
//! For each segment, the caller fills [`Transfer::pieces`] and calls [`Transfer::start`]. It then calls
//! [`Transfer::advance`] until [`Transfer::is_done`].

mod across;
mod compressed;
pub mod context;
mod fold;
mod returning;
pub mod trials;

use compressed::Wire;
use context::{BoundOperand, CallContext, CopyMethod, Place};
use fold::Stores;
use tutti_plan::segments::Piece;
use tutti_plan::{Rank, WireFormat};
use tutti_sys::error::Result;
use tutti_sys::hash::mix;
use tutti_transport::copy::copy;
use tutti_transport::shm::arena::{SHORT_SLOT_BYTES, SLOT_BYTES};
use tutti_transport::shm::link::{DIRECT_BYTES, Link, Slot};
use tutti_transport::shm::ring::PAYLOAD;

use crate::diagnose;
use crate::links::frames::PLAIN_BYTES;
use crate::links::{LinkId, Links, is_inter_node, present};

/// Below this a direct read's acknowledgement costs more than the copy that it saves.
const LEAST_DIRECT_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Moving,
    /// Peers are still reading the caller's buffer, or the kernel has yet to take the last bytes.
    Settling,
    Done,
}

/// One step of a schedule, and how far it has come.
pub struct Transfer {
    pub sources: Box<[BoundOperand]>,
    /// The destinations in memory.
    pub destinations: Box<[BoundOperand]>,
    /// The links that are sent on, and the class of what they carry.
    pub sends: Box<[LinkId]>,
    /// How many of `sends` are intra-node links. Those come first.
    intra_node_sends: usize,
    pub sent_class: usize,
    /// The contiguous stretches of the current segment.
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
    /// Whether any of its links is inter-node. `has_begun` says whether the message's header has been sent on those.
    crosses: bool,
    has_begun: bool,
    wire: Wire,
    /// Whether the current segment crosses hosts in frames.
    is_framed: bool,
}

impl Transfer {
    pub fn new(
        sources: Box<[BoundOperand]>,
        destinations: Box<[BoundOperand]>,
        mut sends: Box<[LinkId]>,
        sent_class: usize,
    ) -> Self {
        sends.sort_by_key(|&link| is_inter_node(link));
        let intra_node_sends = sends.partition_point(|&link| !is_inter_node(link));
        let crosses =
            intra_node_sends < sends.len() || sources.iter().filter_map(BoundOperand::link).any(is_inter_node);
        let pieces = Vec::with_capacity(1);
        let phase = Phase::Done;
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
            intra_node_sends,
            crosses,
            has_begun: false,
            wire: Wire::default(),
            is_framed: false,
        }
    }

    /// The same, crossing hosts in `format`. If it `relays`, it passes int8 blocks on as they come.
    pub fn in_format(mut self, format: WireFormat, relays: bool) -> Self {
        let sends_int8 = format == WireFormat::Int8 && !self.sends.is_empty();
        let quantised = if sends_int8 { std::mem::take(&mut self.destinations) } else { Box::default() };
        Self { wire: Wire { format, relays, quantised }, ..self }
    }

    /// Starts on `pieces`. If `stable`, nothing overwrites the source before the transfer is done.
    #[inline]
    pub fn start(&mut self, context: &CallContext, stable: bool) {
        self.total = self.pieces.iter().map(|piece| piece.len).sum();
        self.done = 0;
        self.piece = 0;
        self.within = 0;
        self.phase = Phase::Moving;
        self.has_lent = false;
        self.has_begun = false;
        self.is_framed = self.crosses && self.needs_frames(context);
        self.is_stable = stable;
        self.may_lend = context.method == CopyMethod::Direct
            && !self.crosses
            && stable
            && matches!(*self.sources, [BoundOperand { place: Place::Input | Place::Output, class }]
                if context.format.forms[class] == context.format.forms[self.sent_class]);
    }

    /// Counts the transfer as done, for a copy onto itself or one that was carried out by other means.
    pub fn skip(&mut self) {
        self.done = usize::MAX;
        self.phase = Phase::Done;
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    /// The links on which it may be waiting.
    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.sources.iter().filter_map(BoundOperand::link).chain(self.sends.iter().copied())
    }

    /// Tells `found` the peers that keep it from moving: those that have no room, or else those that have sent nothing.
    pub fn blockers(&self, depth: usize, links: &mut Links, mut found: impl FnMut(Rank)) {
        let mut is_blocked = self.phase == Phase::Settling;
        for &link in &self.sends {
            if !(if self.phase == Phase::Settling { links.is_settled(link) } else { links.has_room(link, depth) }) {
                is_blocked = true;
                found(links.peer(link));
            }
        }
        let sources = || self.sources.iter().filter_map(BoundOperand::link);
        // With one source there is no doubt, and looking might cost a system call.
        let is_only = sources().count() == 1;
        for link in sources().filter(|_| !is_blocked) {
            if (is_only && is_inter_node(link)) || !links.has_message(link) {
                found(links.peer(link));
            }
        }
    }

    /// Moves one fragment, up to element `limit`, if all its links allow. Says whether anything happened.
    ///
    /// # Safety
    /// The context's buffers must be valid for all pieces.
    #[inline]
    pub unsafe fn advance(&mut self, limit: usize, context: &CallContext, links: &mut Links) -> Result<bool> {
        if self.phase == Phase::Settling {
            return Ok(self.settle(links));
        }
        // First of all, since this also sends on what an inter-node link has staged.
        let mut has_room = true;
        for &link in &self.sends {
            has_room &= links.has_room(link, context.depth);
        }
        let count = limit.min(self.total) - self.done;
        if !has_room || (count == 0 && self.total != 0) {
            return Ok(false);
        }
        // The length is part of the fingerprint, since in alltoallv only the two ends know it.
        let fingerprint = mix(context.fingerprint, self.total as u64);
        let mut zero_copy = None;
        if self.crosses && !self.is_framed {
            // SAFETY: passed on from the caller.
            zero_copy = unsafe { self.try_zero_copy(count, fingerprint, context, links) };
        }
        let moved = match zero_copy {
            Some(moved) => Some(moved).filter(|&moved| moved > 0),
            // SAFETY: as above.
            None if self.is_framed && self.wire.relays => unsafe {
                self.relay_frame(count, fingerprint, context, links)
            },
            // SAFETY: as above.
            None => unsafe { self.pass_fragment(count, fingerprint, context, links) }?,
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
        for &link in &self.sends[if self.has_lent { 0 } else { self.intra_node_sends }..] {
            is_settled &= links.is_settled(link);
        }
        if is_settled {
            self.phase = Phase::Done;
        }
        is_settled
    }

    /// Moves up to `count` elements, as many as have come on every source, and returns how many that was.
    ///
    /// # Safety
    /// The context's buffers must be valid for all pieces, and every source link must hold the elements that are taken.
    #[inline(always)]
    unsafe fn pass_fragment(
        &mut self,
        mut count: usize,
        fingerprint: u64,
        context: &CallContext,
        links: &mut Links,
    ) -> Result<Option<usize>> {
        let mut borrowed = false;
        for operand in &self.sources {
            let Some(link) = operand.link() else { continue };
            let bytes = match links.intra_node.get_mut(link) {
                Some(intra_node) => match intra_node.front(&present(&links.group).shm)? {
                    Some(fragment) if fragment.fingerprint != fingerprint => {
                        return Err(diagnose::stray_message(
                            present(&links.group),
                            intra_node.peer,
                            Some(self.total),
                            None,
                        ));
                    }
                    fragment => fragment.inspect(|it| borrowed |= it.is_borrowed()).map(|it| it.bytes),
                },
                None if self.is_framed => self.decoded_bytes(link, operand.class, fingerprint, context, links),
                None => self.inter_node_bytes(link, operand.class, fingerprint, context, links),
            };
            let Some(bytes) = bytes else { return Ok(None) };
            count = count.min(bytes >> context.format.shifts[operand.class]);
        }

        let mut must_mark = context.method == CopyMethod::Returned;
        // SAFETY: the caller vouches for the context, and each source has `count` elements.
        if must_mark && let Some(folded) = unsafe { self.fold_and_mark(count, context, links) } {
            count = folded;
            must_mark = false;
        } else if self.sends.is_empty() {
            // A rank's own copy goes a slot's length at a time, so that its links keep moving meanwhile.
            let most = if borrowed || context.method == CopyMethod::Direct { DIRECT_BYTES } else { SLOT_BYTES };
            count = count.min(most >> context.format.shifts[BoundOperand::OUTPUT.class]);
            // SAFETY: as above.
            if !unsafe { self.fold_guarded(count, None, borrowed, context, links) }? {
                return Ok(None);
            }
        } else if let Some(lent) = self.may_lend.then(|| self.lend(count, fingerprint, context, links)).flatten() {
            count = lent;
        } else {
            // SAFETY: as above.
            let Some(sent) = (unsafe { self.send(count, fingerprint, borrowed, context, links) })? else {
                return Ok(None);
            };
            count = sent;
        }
        if must_mark {
            // SAFETY: those elements have been folded.
            unsafe { self.mark_sources(count, context, links) };
        }
        for operand in &self.sources {
            if let Some(link) = operand.link() {
                links.consume(link, count << context.format.shifts[operand.class]);
            }
        }
        Ok(Some(count))
    }

    /// Lets the peers read up to `count` elements directly from the source buffer, if they can.
    fn lend(&mut self, count: usize, fingerprint: u64, context: &CallContext, links: &mut Links) -> Option<usize> {
        let piece = self.pieces.get(self.piece)?;
        let operand = self.sources[0];
        let group = present(&links.group);
        let shift = context.format.shifts[operand.class];
        let count = count.min(piece.len - self.within).min(DIRECT_BYTES >> shift);
        if count << shift < LEAST_DIRECT_BYTES {
            return None;
        }
        let data = context.address(operand, &piece.read, self.within);
        let offset = if group.shm.one_process { None } else { group.shm.memory.heap.locate(data, count << shift) };
        let is_private = !group.shm.one_process && offset.is_none();
        let is_readable = || {
            group.origin.single_copy_obstacle.is_none()
                && self.sends.iter().all(|&link| links.intra_node[link].is_readable())
        };
        // A fold would need a second pass over what the kernel copied, which never measured faster than a slot.
        if is_private && (context.format.kernel.is_some() || !is_readable()) {
            self.may_lend = false;
            return None;
        }
        links.has_lent_private |= is_private;
        self.sends
            .iter()
            .for_each(|&link| links.intra_node[link].permit().send_direct(data, offset, count << shift, fingerprint));
        self.has_lent = true;
        self.step_over(count);
        Some(count)
    }

    /// Folds up to `count` elements into a cell, a slot or a stage and sends them, unless it is better to wait for a
    /// slot.
    ///
    /// # Safety
    /// The context's buffers must be valid for all pieces, and every source link must hold the elements that are taken.
    #[inline]
    unsafe fn send(
        &mut self,
        count: usize,
        fingerprint: u64,
        borrowed: bool,
        context: &CallContext,
        links: &mut Links,
    ) -> Result<Option<usize>> {
        let shift = context.format.shifts[self.sent_class];
        let readers = self.intra_node_sends;
        let sends_frame = self.is_framed && readers < self.sends.len();
        let frame = sends_frame.then(|| self.next_frame(count, context, links));
        let count = frame.map_or(count, |(count, _)| count);
        let mut slot: Option<Slot> = None;
        let (room, capacity) = match links.intra_node.get_mut(self.sends[0]) {
            Some(first) if count > PAYLOAD >> shift => {
                let capacity = if self.crosses { SHORT_SLOT_BYTES } else { SLOT_BYTES };
                let resting = context.resting_slots(capacity.min(self.total << shift));
                slot = first.claim(&present(&links.group).shm, readers, context.depth, resting);
                // All slots may be held by calls that peers have not reached. Cells are slow, but always there.
                if slot.is_none() && !first.has_room(1) {
                    return Ok(None);
                }
                slot.map_or_else(|| (first.permit().payload(), PAYLOAD), |slot| (slot.data, capacity))
            }
            Some(first) => (first.permit().payload(), PAYLOAD),
            None if sends_frame => (links.room_to_encode(), PLAIN_BYTES),
            None => self.inter_node_room(count << shift, fingerprint, context, links),
        };
        let count = count.min(capacity >> shift);
        let stores = match slot {
            Some(_) if context.method == CopyMethod::Streamed => Stores::Streamed,
            Some(slot) if slot.is_cold => Stores::Cold,
            _ => Stores::Plain,
        };
        // SAFETY: the room holds `count` elements, and is ours until it is sent.
        if !unsafe { self.fold_guarded(count, Some((room, stores)), borrowed, context, links) }? {
            slot.into_iter().for_each(Link::unclaim);
            return Ok(None);
        }
        if let Some((_, position)) = frame {
            // SAFETY: it has just been filled, and no peer on this host has been told of it yet.
            unsafe { self.send_frame(room, (count, position), fingerprint, context, links) };
        } else if readers < self.sends.len() {
            // SAFETY: it has just been filled, and no peer on this host has been told of it yet.
            unsafe { self.send_inter_node(room, count << shift, fingerprint, context, links) };
        }
        for (at, &link) in self.sends[..readers].iter().enumerate() {
            let link = &mut links.intra_node[link];
            match slot {
                Some(slot) => link.permit().send_slot(slot, readers, count << shift, fingerprint),
                None => {
                    if at > 0 {
                        // SAFETY: both are payloads, and only this rank ever writes the first.
                        unsafe { copy(room, link.permit().payload(), count << shift) };
                    }
                    link.permit().send_inline(count << shift, fingerprint);
                }
            }
        }
        if stores == Stores::Cold
            && context.method == CopyMethod::Cached
            && self.done + count == self.total
            && !self.crosses
        {
            links.intra_node[self.sends[0]]
                .prepare_cold(&present(&links.group).shm, SLOT_BYTES.min(self.total << shift));
        }
        Ok(Some(count))
    }

    #[inline(always)]
    fn step_over(&mut self, count: usize) {
        self.within += count;
        if self.within == self.pieces[self.piece].len {
            self.piece += 1;
            self.within = 0;
        }
    }
}
