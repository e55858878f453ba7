//! The cost model for GPUs, by which every rank picks the same algorithm and protocol for a call.

use super::route::FEW_PEERS;
use super::{GpuConfig, Protocol, Route, SLOTS, Width};
use crate::Collective::{Allreduce, Broadcast, Reduce};
use crate::{
    ALGORITHMS, Algorithm, Collective, Constraints, CostModel, Hierarchy, Machine, Preferences, Query, Shape, Stage,
    Strategy, Task, select,
};

/// The most ranks that all talk to each other at once, unless the user asks for it.
const WIDEST_STAR: u32 = 32;
/// The most bytes for which many ranks all talk to each other through host memory, where their links are then narrow.
const LONGEST_WIDE_STAR: u64 = 1 << 20;
/// The time of a GPU's context switch from one process to another.
const SWITCH_NS: f64 = 150_000.0;
/// From queueing a launch until its first move.
const LAUNCH_NS: f64 = 6_000.0;
/// The GB/s that the slowest NVLinks reach, an A100's. On a faster link, a call changes to an algorithm that moves
/// fewer bytes somewhat early. That costs less than changing late.
const NVLINK_RATE: f64 = 200.0;

/// What a call gets.
pub struct Choice {
    /// Its algorithm, or its stages.
    pub strategy: Strategy,
    /// For the links that can carry it; the others use Simple.
    pub protocol: Protocol,
    /// The bytes of the larger buffer in one segment, unless the engine decides.
    pub segment: Option<usize>,
    /// What the model expects it to take.
    pub nanoseconds: f64,
}

/// A communicator's GPUs and links.
#[derive(Clone, Copy)]
pub struct Model<'a> {
    /// Where the ranks are.
    pub config: &'a GpuConfig,
    /// Which of [`Protocol::ALL`] the user allows.
    pub protocols: [bool; 3],
    /// The network interfaces of a host.
    pub rails: u32,
}

impl<'a> Model<'a> {
    /// With all protocols allowed.
    pub fn new(config: &'a GpuConfig, rails: u32) -> Self {
        Self { config, protocols: [true; 3], rails }
    }

    /// Selects a strategy for each protocol, and takes the pair that should be fastest.
    pub fn collective(&self, query: &Query, preferences: &Preferences) -> Choice {
        let priced = |protocol| {
            let model = WithProtocol { model: self, protocol };
            let (crate::Choice { strategy, segment }, _) = select(&model, query, preferences, None);
            let nanoseconds = self.nanoseconds(&strategy, protocol, query);
            Choice { strategy, protocol, segment, nanoseconds }
        };
        cheapest(self.protocols().map(priced), |choice| choice.nanoseconds)
    }

    /// What a call should take by a strategy and a protocol.
    pub fn nanoseconds(&self, strategy: &Strategy, protocol: Protocol, query: &Query) -> f64 {
        LAUNCH_NS + WithProtocol { model: self, protocol }.cost(strategy, query)
    }

    /// The bytes a nanosecond that one block moves.
    pub fn block_rate(protocol: Protocol) -> f64 {
        match protocol {
            Protocol::Ll => 6.0,
            Protocol::Ll128 => 12.0,
            Protocol::Simple => 60.0,
        }
    }

    /// The bytes a nanosecond that a rank's proxy thread carries over TCP, counting both ways. A socket's rate is for
    /// each way.
    pub fn proxy_rate() -> f64 {
        2.0 * Machine::network(1, 1, 1).wire_rate
    }

    /// The protocol of a send and its receive, and the nanoseconds that they should take. `is_direct` says that the two
    /// ranks reach each other's memory.
    pub fn message(&self, bytes: usize, is_direct: bool) -> (Protocol, f64) {
        // LL and LL128 save a fence for each slice but move fewer bytes a second, so they are for messages of one
        // slice.
        let is_one_slice = |&protocol: &Protocol| {
            let spread = Route::of_message(true).spread(self.config, protocol, bytes);
            bytes <= spread.channels * spread.slice_bytes
        };
        let lined = self.protocols().find(is_one_slice).or(self.protocols().last());
        let protocol = lined.filter(|_| is_direct).unwrap_or(Protocol::Simple);
        let level = if is_direct { self.config.outermost_level.max(1) } else { self.config.outermost_level };
        let machine = self.machine(level, protocol, 1);
        (protocol, LAUNCH_NS + machine.hop_ns + bytes as f64 / machine.read_rate.min(machine.wire_rate))
    }

    /// Those that the settings allow and the links can carry, or else Simple.
    fn protocols(&self) -> impl Iterator<Item = Protocol> {
        let [ll, ll128] = self.config.has_lines();
        let usable =
            move |&protocol: &Protocol| [ll, ll128, true][protocol as usize] && self.protocols[protocol as usize];
        let none = !Protocol::ALL.iter().any(usable);
        Protocol::ALL.into_iter().filter(usable).chain(none.then_some(Protocol::Simple))
    }

    fn best(
        &self,
        able: impl Iterator<Item = &'static Algorithm>,
        query: &Query,
        machine: &Machine,
        level: usize,
    ) -> Algorithm {
        let is_proxied = level == 0 || !self.config.peer_access.is_full;
        // With a root, a tree does as well as a star at every size.
        let has_better = query.bytes > LONGEST_WIDE_STAR || matches!(query.collective, Broadcast | Reduce);
        let needs_few_peers = is_proxied && query.ranks > FEW_PEERS && has_better;
        let priced = |algorithm: &'static Algorithm| {
            let traits = algorithm.traits();
            // With two ranks every algorithm is one direct exchange, so prefer those that are written as one.
            let is_unfit =
                if traits.is_star { query.ranks > WIDEST_STAR } else { traits.joins_chunks || query.ranks == 2 };
            // Narrow links are the lesser evil: an alltoall has no algorithm that avoids both.
            let drawbacks = (is_unfit, needs_few_peers && traits.meets_all);
            (drawbacks, self.price(algorithm, query, machine), algorithm)
        };
        let (_, _, best) = cheapest(able.map(priced), |it| (it.0, it.1));
        best.clone()
    }

    fn price(&self, algorithm: &Algorithm, query: &Query, machine: &Machine) -> f64 {
        // The host's formula has a rank write its input once for all readers, but the kernel writes it for each.
        let is_broadcast = matches!(query.collective, Allreduce | Broadcast);
        let copies = if is_broadcast && algorithm.traits().repeats_input { query.ranks.max(3) - 2 } else { 0 };
        algorithm.cost(query, machine) + f64::from(copies) * query.bytes as f64 / machine.write_rate
    }

    /// The links of a level: between hosts, between the GPUs of a host, or within a GPU.
    fn machine(&self, level: usize, protocol: Protocol, speakers: u32) -> Machine {
        let config = self.config;
        let hop_ns = match protocol {
            Protocol::Ll => 3000.0,
            Protocol::Ll128 => 3300.0,
            Protocol::Simple => 5000.0,
        };
        let rate = Self::block_rate(protocol) * config.channels as f64;
        let mut machine = Machine {
            hop_ns,
            send_ns: 250.0,
            receive_ns: 250.0,
            write_rate: rate,
            read_rate: rate,
            local_rate: rate,
            rounding_rate: f64::INFINITY,
            slice_bytes: (config.channels * config.direct.bytes) as u64,
            ..Machine::shared_memory(1, 1)
        };
        if level == 0 {
            let network = Machine::network(speakers, speakers, self.rails);
            // Speakers take turns at the rails, so a pipeline fills as fast as if one of them had the rails to itself.
            let slots = config.proxied(Width::Wide);
            let slice_bytes = (slots.channels * slots.bytes) as u64 / u64::from(speakers.max(1));
            machine = Machine { hop_ns: hop_ns + network.hop_ns, slice_bytes, ..network };
            machine.write_rate = rate;
            machine.read_rate = rate;
            machine.local_rate = rate;
            // All of a rank's bytes also pass its one proxy thread, however many rails there are.
            machine.wire_rate = 1.0 / (1.0 / network.wire_rate + 2.0 / Self::proxy_rate());
        } else if !config.peer_access.is_full {
            machine.hop_ns = hop_ns + 10_000.0;
            machine.wire_rate = 8.0;
        } else if level == 1 {
            machine.wire_rate = if config.peer_access.has_long_stores { NVLINK_RATE } else { 20.0 };
        }
        if config.is_gated {
            // In each round of the processes, a rank gets at most what its links hold.
            let round = SWITCH_NS * f64::from(config.ranks_per_gpu);
            let held = machine.slice_bytes as f64 * SLOTS as f64 * f64::from(config.ranks_per_host.max(2) - 1);
            machine.hop_ns += round;
            machine.read_rate = held / round;
        }
        machine
    }
}

/// The costs when all links that can use one protocol do.
struct WithProtocol<'a> {
    model: &'a Model<'a>,
    protocol: Protocol,
}

impl WithProtocol<'_> {
    fn flat_machine(&self) -> Machine {
        self.model.machine(self.model.config.outermost_level, self.protocol, self.model.config.ranks_per_host)
    }

    fn stage_machine(&self, stage: &Stage, shape: Shape) -> Machine {
        let speakers = if shape == Shape::Columns { self.model.config.ranks_per_host } else { 1 };
        self.model.machine(stage.level, self.protocol, speakers)
    }

    fn cheapest_flat(&self, query: &Query, is_allowed: impl Fn(&Algorithm) -> bool) -> Strategy {
        let able = ALGORITHMS.iter().filter(|it| self.can_run(it, query.collective) && is_allowed(it));
        Strategy::Flat(self.model.best(able, query, &self.flat_machine(), self.model.config.outermost_level))
    }

    fn hierarchy(&self, query: &Query, shape: Shape) -> Option<Strategy> {
        let pick = |stage: &Stage| {
            // Two ranks of a host have two links each way: one for the stage up, and one for the stage down.
            let task = Task { collective: stage.collective, ranks: stage.ranks.min(4), rank: 0, root: 0 };
            let able = stage.algorithms().filter(|it| stage.level == 0 || it.schedule(&task).lanes.len() == 1);
            self.model.best(able, &stage.query(query), &self.stage_machine(stage, shape), stage.level)
        };
        Hierarchy::new(query.collective, &self.model.config.layout, shape, pick).map(Strategy::Layered)
    }
}

impl CostModel for WithProtocol<'_> {
    fn can_run(&self, algorithm: &Algorithm, collective: Collective) -> bool {
        // The kernel orders rounds by counting slices. In an alltoallv only a pair of ranks knows how many it has, so
        // all steps must be in one round.
        algorithm.supports(collective) && (collective != Collective::Alltoallv || algorithm.traits().is_star)
    }

    fn has_levels(&self) -> bool {
        true
    }

    fn cost(&self, strategy: &Strategy, query: &Query) -> f64 {
        match strategy {
            Strategy::Flat(algorithm) => self.model.price(algorithm, query, &self.flat_machine()),
            Strategy::Layered(hierarchy) => {
                let price = |(stage, algorithm): &(Stage, Algorithm)| {
                    self.model.price(algorithm, &stage.query(query), &self.stage_machine(stage, hierarchy.shape()))
                };
                hierarchy.stages().iter().map(price).sum()
            }
        }
    }

    fn cheapest(&self, query: &Query, constraints: &Constraints) -> Strategy {
        // Relaying an alltoall saves messages only by joining chunks, which the kernel does not do.
        let is_flat = constraints.flat || query.collective.uniform() == Collective::Alltoall;
        let shapes = if is_flat { &[] } else { Shape::of(query.collective) };
        let hierarchies: Vec<_> = shapes.iter().filter_map(|&shape| self.hierarchy(query, shape)).collect();
        if hierarchies.is_empty() {
            return self.cheapest_flat(query, |algorithm| !algorithm.traits().is_only_for_order);
        }
        cheapest(hierarchies.into_iter(), |strategy| self.cost(strategy, query))
    }

    fn cheapest_in_rank_order(&self, query: &Query) -> Strategy {
        self.cheapest_flat(query, |algorithm| algorithm.keeps_rank_order(query.collective))
    }
}

/// The item with the least key. Ties go to the earlier item.
fn cheapest<T, K: PartialOrd>(items: impl Iterator<Item = T>, key: impl Fn(&T) -> K) -> T {
    items.reduce(|best, next| if key(&next) < key(&best) { next } else { best }).expect("there is always a candidate")
}
