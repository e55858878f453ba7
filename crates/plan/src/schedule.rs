//! One rank's part of a collective, free of bytes, types, pointers and transports.
//!
//! A *chunk* is a logical share of a buffer. A [`Step`] folds its sources into its destinations over a [`Span`] of
//! chunks. A [`Round`] runs its steps concurrently, slice by slice; a [`Lane`] runs its rounds in order; a
//! [`Schedule`] runs its lanes concurrently. The engine repeats the schedule for each *segment*: the same element range
//! of every chunk.
//!
//! The rules, which the verifier enforces:
//!
//! 1. A link is a FIFO without tags from one rank to another in one lane. In one round at most one step sends on a
//!    link and at most one receives from it. No rank links to itself.
//! 2. A transfer moves only while both ends are in its round, and a link holds one slice.
//! 3. A step may write the very chunks that it reads. It may also overwrite chunks that an earlier step of its round
//!    reads, if both steps list the same chunks in the same order: the write trails the read. Any other overlap that
//!    no wait orders is an error, with input and output taken to be the same memory as well as apart.
//! 4. All links that a step sends on carry the same [`Form`], so it writes its result once for all to read.
//! 5. A step over no chunks still sends and awaits a header.
//! 6. Both ends of a link name the same [`WireFormat`]. All destinations of a step that sends in int8 have one form.

use std::sync::Arc;

use crate::{Rank, WireFormat};

/// The most lanes in a schedule.
pub const MAX_LANES: usize = 8;

/// One rank's part of a collective.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// How many chunks a buffer has: the same on all ranks. A collective with blocks has one for each rank, or cuts
    /// every block into equally many [parts](crate::Task::parts).
    pub chunks: u32,
    /// How many scratch buffers the algorithm may use. The same on all ranks, since it sizes the segment.
    pub scratch: u8,
    /// How many chunks a scratch buffer holds. The chunks that a rank keeps in one lie among this many neighbours, so
    /// they can be stored by their remainders. In an alltoall it may exceed `chunks`. The same on all ranks.
    pub scratch_chunks: u32,
    /// Whose block each chunk of the input and output is, if not that of the rank with its number. The same on all
    /// ranks, and shared with the [`Layout`](crate::Layout).
    pub order: Option<Arc<[Rank]>>,
    /// The lanes. Lane `i` talks only to lane `i` of other ranks; all ranks have equally many.
    pub lanes: Vec<Lane>,
}

/// Rounds that run in order.
pub type Lane = Vec<Round>;

/// Steps that run concurrently.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Round {
    /// The steps. A write trails only reads that are listed before it.
    pub steps: Vec<Step>,
    /// How many times it runs, each step moving on by its [`RepeatStride`]. At least one.
    pub repeat: u32,
    /// A round of another lane that must have finished this segment, all repeats included, before this one starts.
    pub after: Option<RoundId>,
}

/// Names a round of a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoundId {
    /// Index into [`Schedule::lanes`].
    pub lane: usize,
    /// Index into that lane.
    pub round: usize,
}

/// Folds the sources from left to right and writes the result to every destination.
///
/// Send, receive, copy and reduce are all this. Only a step over no chunks may lack sources or destinations.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// The chunks worked on, which also gives the length of what links carry.
    pub span: Span,
    /// Where destinations in memory put those chunks, if not in the same places. Needs blocks of one length, so it is
    /// for alltoall alone.
    pub onto: Option<Span>,
    /// What is folded.
    pub sources: Vec<Operand>,
    /// Where the result goes.
    pub destinations: Vec<Operand>,
    /// How the step changes from one repeat of its round to the next.
    pub repeat_stride: RepeatStride,
    /// How its links carry elements between hosts.
    pub wire: WireFormat,
}

/// What each repeat adds to a step's chunk numbers and peers, modulo their number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RepeatStride {
    /// Added to the start of the step's spans.
    pub chunks: i32,
    /// Added to every peer.
    pub peers: i32,
}

/// Where a step reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// The caller's input, never written. Its form is [`Form::Raw`].
    Input,
    /// The caller's output. Its form is [`Form::Final`].
    Output,
    /// One of the scratch buffers, each with [room](Schedule::scratch_chunks) for chunks of a segment. A rank uses a
    /// buffer in one form only.
    Scratch(u8, Form),
    /// The link from or to a peer in this lane. Both ends name the same form.
    Peer(Rank, Form),
    /// A numbered link through a switch that reduces, in this lane. The switch folds the next message of every rank
    /// that writes the link, in rank order, and hands the result to every rank that reads it. No engine has such links,
    /// so no [`Algorithm`](crate::Algorithm) uses them: they are for the verifier and the simulator.
    Switch(u32, Form),
}

/// How far data has come in a reduction, which decides how it is stored. Collectives that only move data ignore it.
///
/// A step's result is in the form of its source if it has just one, and partial otherwise. A destination may have
/// that form or a later one, and a rounded result may also be widened again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    /// One rank's input as it was given.
    Raw,
    /// A running result, held *wide*: as f32 for narrower floats.
    Partial,
    /// One level's running result in a hierarchy, rounded to the element type so that it travels narrow. Under an
    /// operation that scales or divides it is held wide instead.
    Rounded,
    /// A finished result in the element type: rounded, and divided if it is an average. Never folded again.
    Final,
}

/// A sequence of chunk numbers: runs of neighbours at a fixed stride, wrapping around its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first chunk, counted from the start of the window.
    pub start: u32,
    /// How many chunks in all; the last run may be short.
    pub len: u32,
    /// How many chunks in a run; at least one.
    pub run: u32,
    /// From the start of one run to the start of the next.
    pub stride: i32,
    /// The chunks among which it wraps, also from one repeat to the next.
    pub window: Window,
}

/// Neighbouring chunks: the part of a buffer on which some ranks work together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The first of them.
    pub base: u32,
    /// How many there are, or zero for as many as the buffer has.
    pub size: u32,
}

impl Window {
    /// The whole buffer.
    pub const ALL: Self = Self { base: 0, size: 0 };

    /// How many chunks it has, in a buffer of `chunks`.
    pub fn len(self, chunks: u32) -> u32 {
        if self.size == 0 { chunks } else { self.size }
    }
}

/// `value + by * times`, modulo `modulus`.
fn shifted(value: u32, by: i32, times: u32, modulus: u32) -> u32 {
    (i64::from(value) + i64::from(by) * i64::from(times)).rem_euclid(i64::from(modulus)) as u32
}

impl Schedule {
    /// A schedule of one lane.
    pub fn single(chunks: u32, scratch: u8, lane: Lane) -> Self {
        Self::new(chunks, scratch, vec![lane])
    }

    /// A schedule with blocks in rank order and scratch for every chunk.
    pub fn new(chunks: u32, scratch: u8, lanes: Vec<Lane>) -> Self {
        Self { chunks, scratch, scratch_chunks: chunks, order: None, lanes }
    }

    /// How many segments an engine must let the lanes be spread over: a lane may enter a segment once all lanes have
    /// left the one this many before. The verifier proves progress for this number. More only removes waits.
    pub fn segments_in_flight(&self) -> usize {
        self.lanes.len().clamp(1, 2)
    }

    /// The part of the input and the output that `chunk` is.
    pub fn block(&self, chunk: u32) -> u32 {
        self.order.as_ref().map_or(chunk, |order| order[chunk as usize])
    }
}

impl Round {
    /// A round that runs once and waits for no other lane.
    pub fn new(steps: impl IntoIterator<Item = Step>) -> Self {
        Self::repeated(1, steps)
    }

    /// A round that runs `repeat` times and waits for no other lane.
    pub fn repeated(repeat: u32, steps: impl IntoIterator<Item = Step>) -> Self {
        Self { steps: steps.into_iter().collect(), repeat, after: None }
    }
}

impl Span {
    /// No chunks: a bare signal.
    pub const EMPTY: Self = Self::range(0, 0);

    /// A single chunk.
    pub const fn one(chunk: u32) -> Self {
        Self::range(chunk, 1)
    }

    /// `len` neighbours from `start` on.
    pub const fn range(start: u32, len: u32) -> Self {
        Self::strided(start, len, 1, 1)
    }

    /// `len` chunks from `start` on, in runs of `run` that start `stride` apart.
    pub const fn strided(start: u32, len: u32, run: u32, stride: i32) -> Self {
        Self { start, len, run, stride, window: Window::ALL }
    }

    /// The number of the first chunk.
    pub const fn first(self) -> u32 {
        self.window.base + self.start
    }

    /// The chunk numbers in order, for a buffer of `chunks` chunks.
    pub fn iter(self, chunks: u32) -> impl Iterator<Item = u32> + Clone {
        let base = self.window.base;
        let size = self.window.len(chunks);
        (0..self.len).map(move |at| base + shifted(self.start + at % self.run, self.stride, at / self.run, size))
    }
}

impl Operand {
    /// The form of the data there.
    pub fn form(self) -> Form {
        match self {
            Self::Input => Form::Raw,
            Self::Output => Form::Final,
            Self::Scratch(_, form) | Self::Peer(_, form) | Self::Switch(_, form) => form,
        }
    }

    /// The rank at the other end, if this is a link.
    pub fn peer(self) -> Option<Rank> {
        match self {
            Self::Peer(peer, _) => Some(peer),
            _ => None,
        }
    }
}

impl Step {
    /// A step that keeps chunks in their places and is the same in every repeat.
    pub fn new(
        span: Span,
        sources: impl IntoIterator<Item = Operand>,
        destinations: impl IntoIterator<Item = Operand>,
    ) -> Self {
        let sources = sources.into_iter().collect();
        let destinations = destinations.into_iter().collect();
        Self {
            span,
            onto: None,
            sources,
            destinations,
            repeat_stride: RepeatStride::default(),
            wire: WireFormat::Plain,
        }
    }

    /// A step with one source and one destination: a send, a receive or a local copy.
    pub fn copy(span: Span, source: Operand, destination: Operand) -> Self {
        Self::new(span, [source], [destination])
    }

    /// The same step, moving on by `chunks` and `peers` with each repeat.
    pub fn striding(self, chunks: i32, peers: i32) -> Self {
        Self { repeat_stride: RepeatStride { chunks, peers }, ..self }
    }

    /// Whether it sends in int8 what its only source, a link, has brought in int8.
    pub fn relays_blocks(&self) -> bool {
        self.sends_int8() && matches!(*self.sources, [only] if only.peer().is_some())
    }

    /// Whether it quantises its result.
    pub fn quantises(&self) -> bool {
        self.sends_int8() && !self.relays_blocks()
    }

    pub(crate) fn sends_int8(&self) -> bool {
        self.wire == WireFormat::Int8 && self.destinations.iter().any(|destination| destination.peer().is_some())
    }

    /// The chunks read, and the chunks written, in repeat number `turn`.
    pub fn spans(&self, turn: u32, chunks: u32) -> (Span, Span) {
        let moved = |span: Span| Span {
            start: shifted(span.start, self.repeat_stride.chunks, turn, span.window.len(chunks)),
            ..span
        };
        (moved(self.span), moved(self.onto.unwrap_or(self.span)))
    }

    /// The rank that `peer` stands for in repeat number `turn`. [Switches](crate::wire_switches) stay put.
    pub fn peer(&self, peer: Rank, turn: u32, ranks: u32) -> Rank {
        if peer < ranks { shifted(peer, self.repeat_stride.peers, turn, ranks) } else { peer }
    }
}
