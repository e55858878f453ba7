//! Small calls as straight-line code.
//!
//! When each transfer of a plan is one fragment, all offsets are known in advance and the moves can simply run in
//! order. If anything unusual happens, from a full link to a late peer or a wrong fingerprint, the general loop takes
//! over at the move that was reached.

use tutti_plan::segments::Piece;
use tutti_reduce::{Destination, Source};
use tutti_sys::hash::mix;
use tutti_transport::copy::{copy, copy_into, copy_out};
use tutti_transport::shm::arena::SLOT_BYTES;
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::link::{CELLS, Link};
use tutti_transport::shm::ring::PAYLOAD;

use super::program::Program;
use crate::links::{LinkId, Links};
use crate::transfer::context::{BoundOperand, CallContext, CopyMethod, Place};
use tutti_plan::segments::Segmentation;

/// A plan's moves in compiled form. They have the same indices as in the program.
pub enum FastPath {
    /// A send and a fold with the same peer, which is short enough to be worth a routine without loops.
    PairwiseExchange(PairwiseExchange),
    Actions(Box<[Action]>),
}

/// Offsets are in bytes.
pub struct PairwiseExchange {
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
enum FastOperand {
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
    Send { from: FastOperand, links: Box<[LinkId]>, kept: Option<usize> },
    Copy { from: FastOperand, to: usize },
    Pair { from: [FastOperand; 2], to: usize, fold: PairFold },
    Fold { from: Box<[FastOperand]>, to: usize },
}

impl FastPath {
    pub fn compile(program: &Program, segmentation: &Segmentation, context: &CallContext) -> Option<Self> {
        let ([lane], 1, 0) = (&*program.lanes, segmentation.segments, program.dimensions.scratch_buffers()) else {
            return None;
        };
        if context.codecs.is_some() {
            return None;
        }
        let format = &context.format;
        let mut pieces = Vec::new();
        let shift = format.shifts[BoundOperand::INPUT.class];
        let mut actions = Vec::with_capacity(lane.moves.len());
        for round in &lane.rounds {
            let mut has_waited = false;
            for it in &lane.moves[round.moves.clone()] {
                segmentation.cut(&it.read, &it.written, 0, &mut pieces);
                let piece = match *pieces {
                    [] => Piece::default(),
                    [piece] if piece.len <= SLOT_BYTES >> shift => piece,
                    _ => return None,
                };
                let operand = |operand: &BoundOperand| match operand.place {
                    _ if format.is_wide(operand.class) => None,
                    Place::Input => Some(FastOperand::Input(piece.read.input << shift)),
                    Place::Output => Some(FastOperand::Output(piece.read.output << shift)),
                    Place::Link(link) => Some(FastOperand::Link(link)),
                    Place::Scratch(_) => None,
                };
                let transfer = &it.transfer;
                let to = piece.written.output << shift;
                let from: Box<[FastOperand]> = transfer.sources.iter().map(operand).collect::<Option<_>>()?;
                let copies = |class| matches!(*transfer.sources, [operand] if format.forms[operand.class] == format.forms[class]);
                has_waited |= transfer.sources.iter().any(|operand| operand.link().is_some());
                let kind = match (&*transfer.destinations, transfer.sends.is_empty()) {
                    // A send that came after a wait in the same round could leave two ranks waiting for each other.
                    (kept @ ([] | [BoundOperand::OUTPUT]), false)
                        if !has_waited
                            && (from.is_empty() || copies(transfer.sent_class))
                            && kept.iter().all(|operand| copies(operand.class)) =>
                    {
                        Kind::Send {
                            from: from.first().copied().unwrap_or(FastOperand::Input(0)),
                            links: transfer.sends.clone(),
                            kept: kept.first().map(|_| to),
                        }
                    }
                    ([BoundOperand::OUTPUT], true) if copies(BoundOperand::OUTPUT.class) => {
                        Kind::Copy { from: from[0], to }
                    }
                    ([BoundOperand::OUTPUT], true) => match (&*from, format.kernel.and_then(|kernel| kernel.pair())) {
                        (&[a, b], Some(fold)) => Kind::Pair { from: [a, b], to, fold },
                        _ => Kind::Fold { from, to },
                    },
                    ([], true) => Kind::Fold { from, to },
                    _ => return None,
                };
                actions.push(Action { count: piece.len, bytes: piece.len << shift, kind });
            }
        }
        Some(PairwiseExchange::of(&actions).map_or_else(|| Self::Actions(actions.into()), Self::PairwiseExchange))
    }

    /// Runs the call. Returns the index of the move at which it gave up, if it did.
    ///
    /// # Safety
    /// The context's buffers must be valid for the call that this was compiled for.
    #[inline(always)]
    pub unsafe fn run(&self, context: &CallContext, links: &mut Links, spins: u32) -> Option<usize> {
        // An inter-node link is not among these, and so is left to the general loop.
        let Links { intra_node, sources, group, .. } = links;
        let directory = group.as_deref().map(|group| &group.shm);
        match self {
            Self::PairwiseExchange(exchange) => match (intra_node.get_mut(exchange.link), directory) {
                // SAFETY: passed on from the caller.
                (Some(link), Some(directory)) => unsafe { exchange.run(context, link, directory, spins) },
                _ => Some(0),
            },
            Self::Actions(actions) => {
                // A closure here would not be inlined.
                for (at, action) in actions.iter().enumerate() {
                    // SAFETY: as above.
                    if unsafe { action.run(context, intra_node, sources, directory, spins) }.is_none() {
                        return Some(at);
                    }
                }
                None
            }
        }
    }
}

/// Sends the `bytes` at `from` as one fragment on all `links`, or on none.
///
/// # Safety
/// `from` must be valid for `bytes`, which fit a slot.
#[inline(always)]
unsafe fn send(
    from: *const u8,
    bytes: usize,
    fingerprint: u64,
    context: &CallContext,
    links: &[LinkId],
    intra_node: &mut [Link],
    directory: &Directory,
) -> Option<()> {
    let depth = if bytes <= PAYLOAD { CELLS } else { context.depth };
    if !links.iter().all(|&link| intra_node.get_mut(link).is_some_and(|link| link.has_room(depth))) {
        return None;
    }
    if bytes <= PAYLOAD {
        for &link in links {
            let permit = intra_node[link].permit();
            // SAFETY: the source has these bytes, and so has a payload.
            unsafe { copy(from, permit.payload(), bytes) };
            permit.send_inline(bytes, fingerprint);
        }
    } else {
        if context.method != CopyMethod::Cached {
            return None;
        }
        let slot = intra_node[links[0]].claim(directory, links.len(), depth, context.resting_slots(bytes))?;
        // SAFETY: the source has these bytes, and so has a slot.
        unsafe { copy_into(from, slot.data, bytes, slot.is_cold) };
        links.iter().for_each(|&link| intra_node[link].permit().send_slot(slot, links.len(), bytes, fingerprint));
        if slot.is_cold {
            intra_node[links[0]].prepare_cold(directory, bytes);
        }
    }
    Some(())
}

impl PairwiseExchange {
    fn of(actions: &[Action]) -> Option<Self> {
        let [first, second] = actions else { return None };
        let (Kind::Send { from: FastOperand::Input(sent), links, kept: None }, &Kind::Pair { from, to, fold }) =
            (&first.kind, &second.kind)
        else {
            return None;
        };
        let ([FastOperand::Input(own), FastOperand::Link(link)] | [FastOperand::Link(link), FastOperand::Input(own)]) =
            from
        else {
            return None;
        };
        let own_is_first = matches!(from[0], FastOperand::Input(_));
        let count = first.count;
        let bytes = first.bytes;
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

    /// # Safety
    /// The context's buffers must be valid for the call that this was compiled for.
    #[inline(always)]
    unsafe fn run(&self, context: &CallContext, link: &mut Link, directory: &Directory, spins: u32) -> Option<usize> {
        let fingerprint = mix(context.fingerprint, self.count as u64);
        let from = context.input.wrapping_add(self.sent);
        // SAFETY: passed on from the caller.
        if unsafe { send(from, self.bytes, fingerprint, context, &[0], std::slice::from_mut(link), directory) }
            .is_none()
        {
            return Some(0);
        }
        let own = context.input.wrapping_add(self.own);
        let to = context.output.wrapping_add(self.to);
        let Some(theirs) = link.await_whole(directory, fingerprint, self.bytes, spins) else { return Some(1) };
        let (a, b) = if self.own_is_first { (own, theirs) } else { (theirs, own) };
        // SAFETY: every operand has `count` elements.
        unsafe { (self.fold)(to, a, b, self.count) };
        link.pop_whole(directory);
        None
    }
}

impl FastOperand {
    /// Where its data is. That of a link comes from `receive`.
    #[inline(always)]
    fn locate(self, context: &CallContext, receive: impl FnOnce(LinkId) -> Option<*const u8>) -> Option<*const u8> {
        match self {
            Self::Input(offset) => Some(context.input.wrapping_add(offset)),
            Self::Output(offset) => Some(context.output.cast_const().wrapping_add(offset)),
            Self::Link(link) => receive(link),
        }
    }
}

impl Action {
    /// Does all of the move, or nothing.
    ///
    /// # Safety
    /// The context's buffers must be valid for the call that this was compiled for.
    #[inline(always)]
    unsafe fn run(
        &self,
        context: &CallContext,
        intra_node: &mut [Link],
        sources: &mut Vec<Source>,
        directory: Option<&Directory>,
        spins: u32,
    ) -> Option<()> {
        let fingerprint = mix(context.fingerprint, self.count as u64);
        let bytes = self.bytes;
        let mut receive = |link: LinkId| intra_node.get_mut(link)?.await_whole(directory?, fingerprint, bytes, spins);
        let used = match &self.kind {
            Kind::Send { from, links, kept } => {
                let from = from.locate(context, &mut receive)?;
                // SAFETY: passed on from the caller.
                unsafe { send(from, bytes, fingerprint, context, links, intra_node, directory?) }?;
                if let Some(to) = kept.map(|to| context.output.wrapping_add(to)).filter(|&to| from != to) {
                    // SAFETY: both have these bytes, and operands are either the same memory or apart.
                    unsafe { copy(from, to, bytes) };
                }
                return Some(());
            }
            Kind::Copy { from: operand, to } => {
                let from = operand.locate(context, &mut receive)?;
                let to = context.output.wrapping_add(*to);
                // SAFETY: both have these bytes, and operands are either the same memory or apart.
                unsafe {
                    match operand {
                        FastOperand::Link(_) => copy_out(from, to, bytes, context.is_large),
                        _ if from != to => copy(from, to, bytes),
                        _ => {}
                    }
                }
                std::slice::from_ref(operand)
            }
            Kind::Pair { from, to, fold } => {
                let a = from[0].locate(context, &mut receive)?;
                let b = from[1].locate(context, &mut receive)?;
                // SAFETY: every operand has `count` elements.
                unsafe { fold(context.output.wrapping_add(*to), a, b, self.count) };
                from
            }
            Kind::Fold { from, to } => {
                sources.clear();
                for &operand in from {
                    sources.push(Source { data: operand.locate(context, &mut receive)?, wide: false });
                }
                if let (Some(kernel), 1..) = (&context.format.kernel, self.count) {
                    let out = Destination { data: context.output.wrapping_add(*to), wide: false };
                    // SAFETY: every operand has `count` elements.
                    unsafe { kernel.fold(sources, &[out], self.count, &context.factors) };
                }
                &from[..]
            }
        };
        for operand in used {
            if let FastOperand::Link(link) = *operand {
                intra_node[link].pop_whole(directory?);
            }
        }
        Some(())
    }
}
