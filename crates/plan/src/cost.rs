//! The cost model: algorithms count their work, a [`Machine`] prices it, and [`cheapest_algorithm`] takes the cheapest.
//!
//! Ranks choose without talking to each other, so only integer and basic floating-point arithmetic is used: those
//! give the same bits on every processor.

use std::ops::{Add, Mul};

use crate::{ALGORITHMS, Algorithm, Coding, Collective, WireFormat};

/// The longest input that a rank can post on its host's board. With its stamp, that is ten cache lines.
pub const BOARD_BYTES: usize = 632;
/// What reading a post costs, as a share of receiving a message. A reader's cache misses overlap, and it acknowledges
/// nothing. Like the other constants, this is an estimate.
const POST_SHARE: f64 = 0.5;

/// A call to be priced. It holds only what all ranks know alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query {
    /// What is computed.
    pub collective: Collective,
    /// How many ranks take part.
    pub ranks: u32,
    /// The size of the larger buffer; the sum of the blocks for forms with counts. A barrier ignores it.
    pub bytes: u64,
    /// Bytes of [`Form::Partial`](crate::Form::Partial) for each byte of element: 1, 2 or 4.
    pub widening: u32,
}

/// The physical constants that turn counts into time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Machine {
    /// Nanoseconds from publishing a message until a running peer sees it.
    pub hop_ns: f64,
    /// Nanoseconds that sending takes for each peer, apart from the bytes.
    pub send_ns: f64,
    /// Nanoseconds that receiving a message takes, apart from the bytes.
    pub receive_ns: f64,
    /// Bytes a nanosecond (GB/s) that one core writes to links.
    pub write_rate: f64,
    /// Bytes a nanosecond that one core reads from links.
    pub read_rate: f64,
    /// Bytes a nanosecond that one core folds or copies in its own memory.
    pub local_rate: f64,
    /// Bytes of 16-bit floats a nanosecond that one core widens and rounds, on top of folding them. Infinite where that
    /// hides behind the transfer.
    pub rounding_rate: f64,
    /// The bytes in a slice, which each stage of a pipeline handles before the next can start.
    pub slice_bytes: u64,
    /// Ranks for each CPU. Above one, ranks take turns.
    pub crowding: f64,
    /// Nanoseconds that a hop waits for each rank on a core, when ranks take turns.
    pub switch_ns: f64,
    /// Bytes a nanosecond that a rank's share of the network carries each way, every reader of a fan-out taking a copy.
    pub wire_rate: f64,
    /// The messages that a rank can have under way at once. Beyond that, its work slows down in proportion.
    pub concurrency: f64,
    /// Whether short calls can [use the board](Algorithm::uses_board).
    pub has_board: bool,
}

impl Machine {
    /// One host, whose `ranks` ranks share `cpus` CPUs and talk through shared memory. The constants are estimates.
    pub fn shared_memory(ranks: u32, cpus: u32) -> Self {
        Self {
            hop_ns: 150.0,
            send_ns: 30.0,
            receive_ns: 40.0,
            write_rate: 20.0,
            read_rate: 20.0,
            local_rate: 30.0,
            rounding_rate: 50.0,
            slice_bytes: 32 << 10,
            crowding: f64::from(ranks) / f64::from(cpus.max(1)),
            switch_ns: 1500.0,
            wire_rate: f64::INFINITY,
            concurrency: f64::INFINITY,
            has_board: false,
        }
    }

    /// The same for all ranks of a communicator, and not for one stage of a hierarchy.
    pub fn one_host(ranks: u32, cpus: u32) -> Self {
        Self { has_board: true, ..Self::shared_memory(ranks, cpus) }
    }

    /// TCP between hosts, on each of which `speakers` ranks use `rails` rails at once and share `cpus` CPUs. The
    /// constants are estimates.
    pub fn network(speakers: u32, cpus: u32, rails: u32) -> Self {
        let speakers = f64::from(speakers.max(1));
        // A system call, which waits for a CPU, and a turn at the adapter after each other speaker's message.
        let message_ns = 3000.0 * (speakers / f64::from(cpus.max(1))).max(1.0) + 500.0 * (speakers - 1.0);
        Self {
            hop_ns: 25_000.0,
            send_ns: message_ns,
            receive_ns: message_ns,
            rounding_rate: f64::INFINITY,
            wire_rate: 3.0 * f64::from(rails.max(1)) / speakers,
            // Many flows into one port overrun the switch's buffer, and each costs a socket.
            concurrency: 8.0,
            ..Self::shared_memory(1, 1)
        }
    }

    /// The same network, when what crosses it is coded.
    #[must_use]
    pub fn compressing(self, coding: Coding) -> Self {
        if coding.format == WireFormat::Plain {
            return self;
        }
        let with_codec = |rate: f64| 1.0 / (coding.share() / rate + 1.0 / coding.codec_rate());
        Self {
            write_rate: with_codec(self.write_rate),
            read_rate: with_codec(self.read_rate),
            wire_rate: self.wire_rate / coding.share(),
            ..self
        }
    }

    /// Nanoseconds that one core takes over `work`.
    pub(crate) fn time(&self, work: Work) -> f64 {
        work.sent * self.send_ns
            + work.received * self.receive_ns
            + work.written / self.write_rate
            + work.read / self.read_rate
            + work.local / self.local_rate
            + work.rounded / self.rounding_rate
            + work.copies.max(work.read) / self.wire_rate
    }

    /// Nanoseconds for a call among `ranks` ranks.
    pub(crate) fn price(&self, counts: Counts, ranks: u32) -> f64 {
        let at_once = counts.path.sent.max(counts.path.received) / counts.hops.max(1.0);
        let path = self.time(counts.path) * (at_once / self.concurrency).max(1.0);
        if self.crowding <= 1.0 {
            return counts.hops * self.hop_ns + path;
        }
        let shared = self.time(counts.total) * self.crowding / f64::from(ranks);
        counts.hops * self.switch_ns * self.crowding + path.max(shared)
    }
}

/// The algorithm that should be fastest. Ties go to the earlier in [`ALGORITHMS`].
pub fn cheapest_algorithm(query: &Query, machine: &Machine) -> &'static Algorithm {
    cheapest(ALGORITHMS.iter().filter(|algorithm| algorithm.supports(query.collective)), query, machine)
}

pub(crate) fn cheapest(
    able: impl Iterator<Item = &'static Algorithm>,
    query: &Query,
    machine: &Machine,
) -> &'static Algorithm {
    cheapest_by(able, query, |algorithm| algorithm.cost(query, machine))
}

pub(crate) fn cheapest_by(
    able: impl Iterator<Item = &'static Algorithm>,
    query: &Query,
    cost: impl Fn(&'static Algorithm) -> f64,
) -> &'static Algorithm {
    let mut able = able.filter(|algorithm| algorithm.is_candidate(query.collective));
    let first = able.next().expect("every collective has an algorithm");
    // With two ranks one direct exchange is best, whatever the constants say. The exception is an allreduce of narrow
    // floats, where the ranks may gain by dividing the rounding between them.
    let shares_rounding = query.ranks == 2 && query.collective == Collective::Allreduce && query.widening > 1;
    if query.ranks <= 2 && !shares_rounding {
        return first;
    }
    let priced = |algorithm: &'static Algorithm| (algorithm, cost(algorithm));
    let rivals = able.filter(|algorithm| !shares_rounding || algorithm.traits().is_star);
    rivals.map(priced).fold(priced(first), |best, next| if next.1 < best.1 { next } else { best }).0
}

/// A query in the terms that the algorithms' formulas use. There are at least two ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Load {
    /// Always the form with one count: blocks are taken to be equal.
    pub collective: Collective,
    pub ranks: u32,
    pub bytes: f64,
    widening: f64,
    slice_bytes: f64,
}

impl Load {
    pub fn new(query: &Query, machine: &Machine) -> Self {
        Self {
            collective: query.collective.uniform(),
            ranks: query.ranks,
            bytes: if query.collective == Collective::Barrier { 0.0 } else { query.bytes as f64 },
            widening: f64::from(query.widening),
            slice_bytes: machine.slice_bytes as f64,
        }
    }

    /// The same call on one of `parts` equal shares of the buffer.
    pub fn share(self, parts: u32) -> Self {
        Self { bytes: self.bytes / f64::from(parts), ..self }
    }

    /// The same call among another number of ranks.
    pub fn among(self, ranks: u32) -> Self {
        Self { ranks, ..self }
    }

    /// The number of ranks besides any one.
    pub fn others(self) -> f64 {
        f64::from(self.ranks - 1)
    }

    /// The bytes as partial results.
    pub fn wide(self) -> f64 {
        self.bytes * self.widening
    }

    /// What a rank does beyond its share when it rounds the whole result itself. An 8-bit float costs three times a
    /// 16-bit one.
    pub fn repeated_rounding(self) -> Work {
        let beyond = self.bytes - self.share(self.ranks).bytes;
        Work { rounded: beyond * (self.widening - 1.0), ..Work::NONE }
    }

    /// The bytes of one rank's input.
    pub fn input_bytes(self) -> f64 {
        if self.collective == Collective::Allgather { self.share(self.ranks).bytes } else { self.bytes }
    }

    /// What the call takes if each rank posts its input once, and reads what it needs of the others' posts.
    pub fn through_board(self) -> Counts {
        let read = if self.collective.has_blocks() { self.share(self.ranks).bytes } else { self.bytes };
        let reading = Work { received: POST_SHARE, ..Work::receive(read) } * self.others();
        Counts::alike(self.ranks, 1.0, Work::send(self.input_bytes()) + reading + Work::local(self.bytes))
    }

    /// The bytes in the first slice.
    pub fn slice(self) -> f64 {
        self.bytes.min(self.slice_bytes)
    }
}

/// Messages and bytes that cores handle.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Work {
    sent: f64,
    received: f64,
    written: f64,
    /// What is written, counted once for each reader.
    copies: f64,
    read: f64,
    local: f64,
    rounded: f64,
}

impl Work {
    pub const NONE: Self =
        Self { sent: 0.0, received: 0.0, written: 0.0, copies: 0.0, read: 0.0, local: 0.0, rounded: 0.0 };

    /// The same bytes to several peers, written once.
    pub fn fan_out(peers: f64, bytes: f64) -> Self {
        Self { sent: peers, written: bytes, copies: peers * bytes, ..Self::NONE }
    }

    /// The same work, where all readers together get `bytes`.
    pub fn delivering(self, bytes: f64) -> Self {
        Self { copies: bytes, ..self }
    }

    pub fn send(bytes: f64) -> Self {
        Self::fan_out(1.0, bytes)
    }

    pub fn receive(bytes: f64) -> Self {
        Self { received: 1.0, read: bytes, ..Self::NONE }
    }

    /// Both ends of a message, or one rank's part in an exchange.
    pub fn transfer(bytes: f64) -> Self {
        Self::send(bytes) + Self::receive(bytes)
    }

    /// Both ends of `messages` messages that carry `bytes` between them.
    pub fn transfers(messages: f64, bytes: f64) -> Self {
        Self { sent: messages, received: messages, written: bytes, copies: bytes, read: bytes, ..Self::NONE }
    }

    /// The result of a step that folds, or stores in the rank's own memory, or both.
    pub fn local(bytes: f64) -> Self {
        Self { local: bytes, ..Self::NONE }
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sent: self.sent + other.sent,
            received: self.received + other.received,
            written: self.written + other.written,
            copies: self.copies + other.copies,
            read: self.read + other.read,
            local: self.local + other.local,
            rounded: self.rounded + other.rounded,
        }
    }
}

impl Mul<f64> for Work {
    type Output = Self;

    fn mul(self, times: f64) -> Self {
        Self {
            sent: self.sent * times,
            received: self.received * times,
            written: self.written * times,
            copies: self.copies * times,
            read: self.read * times,
            local: self.local * times,
            rounded: self.rounded * times,
        }
    }
}

/// What an algorithm, or one phase of it, does. Adding puts phases one after another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Counts {
    /// Messages on the critical path, each waiting for the one before.
    pub hops: f64,
    /// The work on the critical path, with the filling of any pipeline.
    pub path: Work,
    /// The work of all ranks together.
    pub total: Work,
}

impl Counts {
    /// A phase in which `ranks` ranks do the same work side by side; with none, there is no such phase.
    pub fn alike(ranks: u32, hops: f64, each: Work) -> Self {
        let present = f64::from(ranks.min(1));
        Self { hops: hops * present, path: each * present, total: each * f64::from(ranks) }
    }
}

impl Add for Counts {
    type Output = Self;

    fn add(self, next: Self) -> Self {
        Self { hops: self.hops + next.hops, path: self.path + next.path, total: self.total + next.total }
    }
}
