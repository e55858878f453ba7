//! Small calls as straight-line code.
//!
//! When each transfer of a plan is one fragment, all offsets are known in advance and the moves can simply run in
//! order. If anything unusual happens, from a full link to a late peer or a wrong stamp, the general loop takes over
//! at the move that was reached.

use tutti_reduce::{Destination, Source};
use tutti_sys::hash::mix;
use tutti_transport::copy::{copy, copy_into, copy_out};
use tutti_transport::shm::arena::SLOT_BYTES;
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::link::{CELLS, Link};
use tutti_transport::shm::ring::PAYLOAD;

use super::program::Program;
use super::tiling::Tiling;
use crate::links::{LinkId, Links};
use crate::transfer::frame::{Frame, Method, Piece, Place, Port};

/// A plan's moves, one for one.
pub enum Express {
    /// A send and a fold with the same peer, which is short enough to be worth a routine without loops.
    Trade(Trade),
    Actions(Box<[Action]>),
}

/// Offsets are in bytes.
pub struct Trade {
    link: LinkId,
    count: usize,
    bytes: usize,
    sent: usize,
    own: usize,
    to: usize,
    own_is_first: bool,
    fold: PairFold,
}

type PairFold = unsafe fn(*mut u8, *const u8, *const u8, usize);

/// A place in the caller's buffers, or the next fragment on a link.
#[derive(Clone, Copy)]
enum Spot {
    Input(usize),
    Output(usize),
    Link(LinkId),
}

pub struct Action {
    count: usize,
    bytes: usize,
    kind: Kind,
}

enum Kind {
    Send { from: Spot, links: Box<[LinkId]>, kept: Option<usize> },
    Copy { from: Spot, to: usize },
    Pair { from: [Spot; 2], to: usize, fold: PairFold },
    Fold { from: Box<[Spot]>, to: usize },
}

impl Express {
    pub fn compile(program: &Program, tiling: &Tiling, frame: &Frame) -> Option<Self> {
        let ([lane], 1, 0) = (&*program.lanes, tiling.tiles, program.scratch) else { return None };
        let (format, mut pieces) = (&frame.format, Vec::new());
        let shift = format.shifts[Port::INPUT.class];
        let mut actions = Vec::with_capacity(lane.moves.len());
        for round in &lane.rounds {
            let mut has_waited = false;
            for it in &lane.moves[round.moves.clone()] {
                tiling.cut(it.spans, &it.uses, 0, &mut pieces);
                let piece = match *pieces {
                    [] => Piece { len: 0, read: [0; 3], write: [0; 3] },
                    [piece] if piece.len <= SLOT_BYTES >> shift => piece,
                    _ => return None,
                };
                let spot = |port: &Port| match port.place {
                    _ if format.is_wide(port.class) => None,
                    Place::Input => Some(Spot::Input(piece.read[0] << shift)),
                    Place::Output => Some(Spot::Output(piece.read[1] << shift)),
                    Place::Link(link) => Some(Spot::Link(link)),
                    Place::Scratch(_) => None,
                };
                let (transfer, to) = (&it.transfer, piece.write[1] << shift);
                let from: Box<[Spot]> = transfer.sources.iter().map(spot).collect::<Option<_>>()?;
                let copies =
                    |class| matches!(*transfer.sources, [port] if format.forms[port.class] == format.forms[class]);
                has_waited |= transfer.sources.iter().any(|port| port.link().is_some());
                let kind = match (&*transfer.destinations, transfer.sends.is_empty()) {
                    // A send that came after a wait in the same round could leave two ranks waiting for each other.
                    (kept @ ([] | [Port::OUTPUT]), false)
                        if !has_waited
                            && (from.is_empty() || copies(transfer.sent_class))
                            && kept.iter().all(|port| copies(port.class)) =>
                    {
                        Kind::Send {
                            from: from.first().copied().unwrap_or(Spot::Input(0)),
                            links: transfer.sends.clone(),
                            kept: kept.first().map(|_| to),
                        }
                    }
                    ([Port::OUTPUT], true) if copies(Port::OUTPUT.class) => Kind::Copy { from: from[0], to },
                    ([Port::OUTPUT], true) => match (&*from, format.kernel.and_then(|kernel| kernel.pair())) {
                        (&[a, b], Some(fold)) => Kind::Pair { from: [a, b], to, fold },
                        _ => Kind::Fold { from, to },
                    },
                    ([], true) => Kind::Fold { from, to },
                    _ => return None,
                };
                actions.push(Action { count: piece.len, bytes: piece.len << shift, kind });
            }
        }
        Some(Trade::of(&actions).map_or_else(|| Self::Actions(actions.into()), Self::Trade))
    }

    /// Runs the call. Returns the index of the move at which it gave up, if it did.
    ///
    /// # Safety
    /// The frame's buffers must be valid for the call that this was compiled for.
    #[inline(always)]
    pub unsafe fn run(&self, frame: &Frame, links: &mut Links, spins: u32) -> Option<usize> {
        // A far link is not among these, and so is left to the general loop.
        let Links { near, sources, roster, .. } = links;
        let directory = roster.as_deref().map(|roster| &roster.shm);
        match self {
            Self::Trade(trade) => match (near.get_mut(trade.link), directory) {
                // SAFETY: passed on from the caller.
                (Some(link), Some(directory)) => unsafe { trade.run(frame, link, directory, spins) },
                _ => Some(0),
            },
            Self::Actions(actions) => {
                // SAFETY: as above.
                actions.iter().position(|it| unsafe { it.run(frame, near, sources, directory, spins) }.is_none())
            }
        }
    }
}

/// Sends the `bytes` at `from` as one fragment on all `links`, or on none.
#[inline(always)]
unsafe fn send(
    from: *const u8,
    bytes: usize,
    stamp: u64,
    frame: &Frame,
    links: &[LinkId],
    near: &mut [Link],
    directory: &Directory,
) -> Option<()> {
    let depth = if bytes <= PAYLOAD { CELLS } else { frame.depth };
    links.iter().all(|&link| near.get_mut(link).is_some_and(|link| link.has_room(depth))).then_some(())?;
    if bytes <= PAYLOAD {
        for &link in links {
            // SAFETY: the source has these bytes, and so has a payload.
            unsafe { copy(from, near[link].payload(), bytes) };
            near[link].send_inline(bytes, stamp);
        }
    } else {
        (frame.method == Method::Cached).then_some(())?;
        let slot = near[links[0]].claim(directory, links.len(), depth, frame.resting_slots(bytes))?;
        // SAFETY: the source has these bytes, and so has a slot.
        unsafe { copy_into(from, slot.data, bytes, slot.is_cold) };
        links.iter().for_each(|&link| near[link].send_slot(slot, links.len(), bytes, stamp));
        if slot.is_cold {
            near[links[0]].prepare_cold(directory, bytes);
        }
    }
    Some(())
}

impl Trade {
    fn of(actions: &[Action]) -> Option<Self> {
        let [first, second] = actions else { return None };
        let (Kind::Send { from: Spot::Input(sent), links, kept: None }, &Kind::Pair { from, to, fold }) =
            (&first.kind, &second.kind)
        else {
            return None;
        };
        let ([Spot::Input(own), Spot::Link(link)] | [Spot::Link(link), Spot::Input(own)]) = from else { return None };
        let (own_is_first, count, bytes) = (matches!(from[0], Spot::Input(_)), first.count, first.bytes);
        (**links == [link] && count == second.count).then_some(Self {
            link,
            count,
            bytes,
            sent: *sent,
            own,
            to,
            own_is_first,
            fold,
        })
    }

    #[inline(always)]
    unsafe fn run(&self, frame: &Frame, link: &mut Link, directory: &Directory, spins: u32) -> Option<usize> {
        let (stamp, from) = (mix(frame.stamp, self.count as u64), frame.input.wrapping_add(self.sent));
        // SAFETY: passed on from the caller.
        if unsafe { send(from, self.bytes, stamp, frame, &[0], std::slice::from_mut(link), directory) }.is_none() {
            return Some(0);
        }
        let (own, to) = (frame.input.wrapping_add(self.own), frame.output.wrapping_add(self.to));
        let Some(theirs) = link.await_whole(directory, stamp, self.bytes, spins) else { return Some(1) };
        let (a, b) = if self.own_is_first { (own, theirs) } else { (theirs, own) };
        // SAFETY: every operand has `count` elements.
        unsafe { (self.fold)(to, a, b, self.count) };
        link.pop_whole(directory);
        None
    }
}

impl Action {
    /// Does all of the move, or nothing.
    #[inline(always)]
    unsafe fn run(
        &self,
        frame: &Frame,
        near: &mut [Link],
        sources: &mut Vec<Source>,
        directory: Option<&Directory>,
        spins: u32,
    ) -> Option<()> {
        let (stamp, bytes) = (mix(frame.stamp, self.count as u64), self.bytes);
        let mut locate = |spot: Spot| match spot {
            Spot::Input(offset) => Some(frame.input.wrapping_add(offset)),
            Spot::Output(offset) => Some(frame.output.cast_const().wrapping_add(offset)),
            Spot::Link(link) => near.get_mut(link)?.await_whole(directory?, stamp, bytes, spins),
        };
        let used = match &self.kind {
            Kind::Send { from, links, kept } => {
                let from = locate(*from)?;
                // SAFETY: passed on from the caller.
                unsafe { send(from, bytes, stamp, frame, links, near, directory?) }?;
                if let Some(to) = kept.map(|to| frame.output.wrapping_add(to)).filter(|&to| from != to) {
                    // SAFETY: both have these bytes, and operands are either the same memory or apart.
                    unsafe { copy(from, to, bytes) };
                }
                return Some(());
            }
            Kind::Copy { from: spot, to } => {
                let (from, to) = (locate(*spot)?, frame.output.wrapping_add(*to));
                // SAFETY: both have these bytes, and operands are either the same memory or apart.
                unsafe {
                    match spot {
                        Spot::Link(_) => copy_out(from, to, bytes, frame.is_large),
                        _ if from != to => copy(from, to, bytes),
                        _ => {}
                    }
                }
                std::slice::from_ref(spot)
            }
            Kind::Pair { from, to, fold } => {
                let (a, b) = (locate(from[0])?, locate(from[1])?);
                // SAFETY: every operand has `count` elements.
                unsafe { fold(frame.output.wrapping_add(*to), a, b, self.count) };
                from
            }
            Kind::Fold { from, to } => {
                sources.clear();
                for &spot in from {
                    sources.push(Source { data: locate(spot)?, wide: false });
                }
                if let (Some(kernel), 1..) = (&frame.format.kernel, self.count) {
                    let out = Destination { data: frame.output.wrapping_add(*to), wide: false };
                    // SAFETY: every operand has `count` elements.
                    unsafe { kernel.fold(sources, &[out], self.count, &frame.factors) };
                }
                &from[..]
            }
        };
        for spot in used {
            if let Spot::Link(link) = *spot {
                near[link].pop_whole(directory?);
            }
        }
        Some(())
    }
}
