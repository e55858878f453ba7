//! Turns a call into a plan, and remembers plans by signature.

use std::sync::Arc;

use tutti_plan::{Cluster, Collective, Layout, Machine, Query, Strategy, Wishes, select};
use tutti_settings::{CopyChoice, Level, Settings};

use super::express::Express;
use super::frame::{Format, Frame, Method};
use super::links::Links;
use super::program::Program;
use super::tiling::Tiling;
use super::trials::Trial;
use crate::call::Call;
use crate::check::{Footprint, Outline, Seat};
use crate::error::Result;
use crate::shm::arena::SLOTS_A_RANK;
use crate::signature::{Signature, mix};

const MAX_PLANS: usize = 32;
const MAX_PROGRAMS: usize = 64;
/// Where ranks cannot try methods together, transfers from this size on are read directly.
const DIRECT_FROM_BYTES: usize = 128 << 10;

/// What a communicator's choices depend on. All but the rank and the log level is the same on every rank.
pub struct Policy {
    pub seat: Seat,
    pub settings: Arc<Settings>,
    /// The CPUs that the ranks have between them.
    pub cpus: u32,
    /// Absent on one host.
    cluster: Option<Box<Cluster>>,
    /// Whether any two ranks share memory.
    shares_memory: bool,
}

impl Policy {
    /// `hosts` has a label for each rank, and ranks with equal labels share memory. `cpus` are those that the ranks of
    /// the most crowded host have between them.
    pub fn new(seat: Seat, settings: Arc<Settings>, cpus: u32, hosts: &[u32], rails: u32) -> Self {
        debug_assert!(hosts.len() == seat.ranks as usize && rails > 0);
        let cluster = hosts.iter().any(|&host| host != hosts[0]).then(|| {
            let layout = Layout::new(&[hosts]).expect("one level with a label for each rank is a layout");
            Box::new(Cluster { layout, cpus, rails })
        });
        let shares_memory = hosts.iter().collect::<std::collections::HashSet<_>>().len() < hosts.len();
        Self { seat, settings, cpus, cluster, shares_memory }
    }

    fn query(&self, outline: &Outline) -> (Query, Machine) {
        let widening = outline.kernel.map_or(1, |kernel| kernel.wide_size() / kernel.element_size()) as u32;
        let bytes = (outline.elements * outline.element_size) as u64;
        let query = Query { collective: outline.task.collective, ranks: self.seat.ranks, bytes, widening };
        (query, Machine::shared_memory(self.seat.ranks, self.cpus))
    }

    pub fn strategy(&self, outline: &Outline) -> Strategy {
        let ((query, machine), settings) = (self.query(outline), &self.settings);
        match (settings.algorithm.forced(query.collective), &self.cluster) {
            (Some(forced), _) => Strategy::Flat(forced),
            (None, None) => Strategy::Flat(select(&query, &machine)),
            (None, Some(cluster)) => {
                let levels = settings.level_algorithms(query.collective);
                cluster.choose(&query, &Wishes { flat: !settings.hierarchy, levels: &levels })
            }
        }
    }

    /// The cost model's time for a call, in nanoseconds.
    pub fn estimate(&self, outline: &Outline) -> f64 {
        let (query, machine) = self.query(outline);
        match (&self.cluster, self.strategy(outline)) {
            (Some(cluster), strategy) => cluster.cost(&strategy, &query),
            (None, Strategy::Flat(algorithm)) => algorithm.cost(&query, &machine),
            (None, Strategy::Layered(_)) => unreachable!("one host has no hierarchy"),
        }
    }

    /// The method for a transfer of `bytes` that no trial decides.
    pub fn method(&self, bytes: usize) -> Method {
        match self.settings.copy {
            CopyChoice::Cached => Method::Cached,
            CopyChoice::Streamed => Method::Streamed,
            CopyChoice::Auto if bytes < DIRECT_FROM_BYTES => Method::Cached,
            _ => Method::Direct,
        }
    }

    /// The fragments in flight on a link: few enough that a rank can send to all others within its slots.
    pub fn depth(&self) -> usize {
        if self.seat.ranks as usize * 4 <= SLOTS_A_RANK { 4 } else { 2 }
    }

    fn log_choice(&self, signature: Signature, strategy: &Strategy, outline: &Outline, tiles: usize) {
        if self.settings.log >= Level::Debug && self.seat.rank == 0 {
            let (query, _) = self.query(outline);
            let least = format!("the cost model's {:.2} us is the least", self.estimate(outline) / 1e3);
            let reason = match &self.cluster {
                _ if self.settings.algorithm.forced(query.collective).is_some() => {
                    "the `algorithm` setting forces it".into()
                }
                Some(_) => {
                    format!("{least} that the settings allow; {tiles} segment{}", if tiles == 1 { "" } else { "s" })
                }
                None => least,
            };
            self.settings
                .log(Level::Debug, format_args!("{signature} on {} ranks runs {strategy:#}: {reason}", query.ranks));
        }
    }
}

/// All that can be worked out about a call before its pointers are known.
pub struct Plan {
    /// What the rank publishes.
    pub signature: Signature,
    pub fingerprint: u64,
    pub footprint: Footprint,
    pub frame: Frame,
    pub express: Option<Express>,
    pub tiling: Tiling,
    pub program: usize,
    pub trial: Option<usize>,
}

/// A communicator's plans, and the programs and trials that they index.
#[derive(Default)]
pub struct Plans {
    /// The signature of each plan, or one that no call has.
    keys: Vec<Signature>,
    pub plans: Vec<Plan>,
    pub programs: Vec<Program>,
    pub trials: Vec<Trial>,
    evicted: usize,
}

/// The key of a plan that depends on more than a signature.
const UNLISTED: Signature = Signature::NONE;

impl Plans {
    /// The index of the plan for `call`, which is good until the next look-up.
    #[inline(always)]
    pub fn find(&mut self, call: &Call, policy: &Policy, links: &mut Links) -> Result<usize> {
        let wanted = Signature::of(call);
        match self.keys.iter().position(|&key| key == wanted) {
            Some(found) if call.blocks.is_none() => Ok(found),
            _ => self.make(call, policy, links),
        }
    }

    #[inline(never)]
    fn make(&mut self, call: &Call, policy: &Policy, links: &mut Links) -> Result<usize> {
        let outline = policy.seat.outline(call)?;
        let program = self.program(policy, &outline, links)?;
        let (collective, ranks, rank) = (call.collective, policy.seat.ranks, policy.seat.rank);

        let (mut key, mut signature) = (Signature::of(call), Signature::of(call));
        let (mut fingerprint, mut bytes) = (signature.hash(), outline.elements * outline.element_size);
        if let Some(blocks) = &call.blocks {
            (key, signature.count) = (UNLISTED, outline.elements as u64);
            if collective != Collective::Alltoallv {
                fingerprint = blocks.of_input().iter().fold(fingerprint, |hash, block| mix(hash, block.len() as u64));
            }
        }

        let tried = policy.settings.copy == CopyChoice::Auto && policy.shares_memory;
        let trial = Trial::class_of(bytes).filter(|_| tried).map(|class| {
            let known = self.trials.iter().position(|trial| (trial.collective, trial.class) == (collective, class));
            known.unwrap_or_else(|| append(&mut self.trials, Trial::new(collective, class)))
        });
        if let (Collective::Alltoallv, Some(blocks)) = (collective, &call.blocks) {
            bytes = blocks.input.iter().map(|block| block.len() * outline.element_size).max().unwrap_or(0);
        }

        let mut frame = Frame::moving(outline.element_size, policy.depth());
        if let Some(kernel) = outline.kernel {
            frame.format = Format::reducing(kernel, call.operation);
        }
        frame.factors.divisor = match collective {
            Collective::Scan => rank + 1,
            Collective::ExclusiveScan => rank.max(1),
            _ => ranks,
        };
        let segment = policy.settings.segment.bytes(collective);
        let tiling = Tiling::new(call, &outline, &self.programs[program], frame.format.widest(), segment);
        policy.log_choice(signature, &self.programs[program].strategy, &outline, tiling.tiles);
        (frame.method, frame.scratch_stride) = (policy.method(bytes), tiling.scratch_stride);
        let express = (key != UNLISTED).then(|| Express::compile(&self.programs[program], &tiling, &frame)).flatten();
        let plan =
            Plan { signature, fingerprint, footprint: outline.footprint, frame, express, tiling, program, trial };
        Ok(self.store(key, plan))
    }

    fn program(&mut self, policy: &Policy, outline: &Outline, links: &mut Links) -> Result<usize> {
        let (strategy, layout) = (policy.strategy(outline), policy.cluster.as_ref().map(|cluster| &cluster.layout));
        if let Some(known) = self.programs.iter().position(|it| it.task == outline.task && it.strategy == strategy) {
            return Ok(known);
        }
        if self.programs.len() == MAX_PROGRAMS {
            *self = Self { trials: std::mem::take(&mut self.trials), ..Self::default() };
        }
        Ok(append(&mut self.programs, Program::lower(strategy, layout, outline.task, links)?))
    }

    fn store(&mut self, key: Signature, plan: Plan) -> usize {
        let at = match self.keys.iter().position(|&known| known == key) {
            Some(unlisted) => unlisted,
            None if self.keys.len() < MAX_PLANS => {
                self.keys.push(key);
                return append(&mut self.plans, plan);
            }
            None => {
                self.evicted = (self.evicted + 1) % MAX_PLANS;
                self.evicted
            }
        };
        (self.keys[at], self.plans[at]) = (key, plan);
        at
    }
}

/// Pushes without room to spare, since a process may have thousands of these lists. Returns the index.
pub fn append<T>(list: &mut Vec<T>, item: T) -> usize {
    list.reserve_exact(1);
    list.push(item);
    list.len() - 1
}
