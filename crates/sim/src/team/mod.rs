//! Groups that make a call at the same time, and what the call then takes.

mod rival;

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use serde::Serialize;

pub use rival::Rival;

use crate::analytical::Profile;
use crate::choice::{Decision, Request};
use crate::cluster::{GBYTE, Medium};
use crate::error::{ensure, error};
use crate::events::{self, Job, Spans};
use crate::graph::{Census, Fold, Graph, Source};
use crate::loads::Loads;
use crate::pace::Call;
use crate::placed::{Instance, Placed};
use crate::schedules::HostMap;
use crate::{BusyLink, Channels, Choice, Fidelity, Flow, Gpu, Library, Operation, Protocol, Result, Simulator, flows};

/// The largest call.
pub(crate) const MAX_BYTES: u64 = 1 << 50;
/// The most flows that are timed one by one, and that are listed.
const MAX_FLOWS: u64 = 5_000_000;
const MAX_LISTED: u64 = 2_000_000;

/// What one call takes.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The size of the larger buffer.
    pub bytes: u64,
    /// Until the last rank has its result.
    pub time_us: f64,
    /// The part of that which is the launch and the longest chain of hops.
    pub latency_us: f64,
    /// The size over the time.
    pub algbw_gb_s: f64,
    /// The same, scaled as nccl-tests does.
    pub busbw_gb_s: f64,
    /// That of the first group.
    #[serde(flatten)]
    pub choice: Choice,
    /// With NCCL's choices, another of them that is much faster. Only [`Team::predict`] looks for one.
    pub rival: Option<Rival>,
    /// How long the busiest NVLink, and the busiest link of the fabric, are at work.
    #[serde(skip)]
    pub(crate) busy_us: [f64; 2],
}

/// The groups that sit alike.
struct Part {
    host_map: Rc<HostMap>,
    groups: Vec<u32>,
    known: RefCell<FxHashMap<(Operation, String), Rc<Known>>>,
}

/// What holds for a pattern at every size.
struct Known {
    census: Census,
    profile: std::cell::OnceCell<Result<Rc<Profile>>>,
}

/// One call of one part.
struct Share<'a> {
    part: &'a Part,
    operation: Operation,
    decision: Decision,
    known: Rc<Known>,
    call: Call,
}

/// Groups that make the same calls at the same time, and so contend for links.
pub struct Team<'a> {
    pub(crate) simulator: &'a Simulator<'a>,
    pub(crate) groups: Vec<Vec<u32>>,
    parts: Vec<Part>,
}

impl<'a> Team<'a> {
    pub(crate) fn new(simulator: &'a Simulator<'a>, groups: Vec<Vec<u32>>) -> Self {
        let mut parts = Vec::<Part>::new();
        for (number, group) in (0..).zip(&groups).filter(|(_, group)| group.len() > 1) {
            let host_map = simulator.host_map(group);
            match parts.iter_mut().find(|part| Rc::ptr_eq(&part.host_map, &host_map)) {
                Some(part) => part.groups.push(number),
                None => parts.push(Part { host_map, groups: vec![number], known: RefCell::default() }),
            }
        }
        Self { simulator, groups, parts }
    }

    /// The ranks of the first group.
    pub fn ranks(&self) -> &[u32] {
        &self.groups[0]
    }

    /// The first group's rings, trees and NVLS channels.
    pub fn channels(&self) -> Channels {
        Channels::new(self.simulator.cluster(), self.ranks())
    }

    /// What a call of the first group gets.
    ///
    /// # Errors
    ///
    /// If the options force what the library cannot do here, or the size is over a pebibyte.
    pub fn choose(&self, operation: Operation, bytes: u64) -> Result<Choice> {
        let alone = Choice { algorithm: "copy".into(), protocol: Protocol::Simple, channels: 0, threads: 0 };
        Ok(self.shares(operation, bytes)?.first().map_or(alone, |share| share.decision.choice()))
    }

    /// Times a call. One of no bytes takes only its launch.
    ///
    /// # Errors
    ///
    /// As [`Self::choose`], or if it is too large for the fidelity.
    pub fn predict(&self, operation: Operation, bytes: u64) -> Result<Prediction> {
        let prediction = self.time(operation, bytes, &self.progress(operation, bytes))?;
        Ok(Prediction { rival: self.rival(operation, &prediction)?, ..prediction })
    }

    /// Refuses a call that is too large for flows, without building it.
    pub(crate) fn admit(&self, operation: Operation, bytes: u64) -> Result<()> {
        if self.simulator.options.fidelity == Fidelity::Flow {
            self.fold_for_flows(&self.shares(operation, bytes)?)?;
        }
        Ok(())
    }

    fn progress(&self, operation: Operation, bytes: u64) -> impl Fn(f64) {
        move |done| (self.simulator.options.progress)(&format!("{operation} of {bytes} bytes"), done)
    }

    /// As [`Self::predict`]. `progress` hears the share of the flows that are done.
    pub(crate) fn time(&self, operation: Operation, bytes: u64, progress: &dyn Fn(f64)) -> Result<Prediction> {
        let cluster = self.simulator.cluster();
        let options = &self.simulator.options;
        let mut shares = self.shares(operation, bytes)?;
        shares.retain(|_| bytes > 0);
        let by_flows = match options.fidelity {
            Fidelity::Flow if !shares.is_empty() => {
                Some(self.run(&shares, self.fold_for_flows(&shares)?, progress, end_us)?)
            }
            _ => None,
        };
        let mut latency_us = options.constants.of(cluster.gpu, cluster.network).0.launch_us;
        // A rank by itself reads and writes its buffer.
        let copy_us = 2.0 * bytes as f64 / (cluster.gpu.datasheet().memory_gbyte * GBYTE);
        let mut time_us = if shares.is_empty() { latency_us + copy_us } else { 0.0 };
        let mut busy_us = [0.0_f64; 2];
        let profiles = shares.iter().map(|share| self.profile(share)).collect::<Result<Vec<_>>>()?;
        let router = &self.simulator.router;
        let tally = &mut self.simulator.tallies.borrow_mut()[0];
        for (share, profile) in shares.iter().zip(&profiles) {
            let pace = profile.pace(&options.constants, &share.call);
            let own_us = profile.latency_us(&pace) + profile.transfer_us(&share.call, &pace);
            if own_us > time_us {
                time_us = own_us;
                latency_us = profile.latency_us(&pace);
            }
            let cost = |medium: usize| share.call.bytes * pace.slowness[medium];
            (0..2).for_each(|medium| busy_us[medium] = busy_us[medium].max(profile.loads[medium] * cost(medium)));
            let proxy = Medium::Proxy as usize;
            busy_us[1] = busy_us[1].max(profile.loads[proxy] * cost(proxy));
            // Groups of different shapes meet on links too.
            for &(link, load) in profile.shares.iter().filter(|_| shares.len() > 1) {
                tally.add(link, f64::from(load) * cost(router.medium(link) as usize) / router.rates[link as usize]);
            }
        }
        for (link, link_us) in tally.drain().filter(|&(link, _)| router.medium(link) != Medium::Blocks) {
            let busiest = &mut busy_us[usize::from(router.medium(link) != Medium::Nvlink)];
            *busiest = busiest.max(link_us);
            time_us = time_us.max(latency_us + link_us);
        }
        let time_us = by_flows.unwrap_or(time_us);
        let algbw_gb_s = bytes as f64 / time_us / GBYTE;
        let busbw_gb_s = algbw_gb_s * operation.bus_factor(self.ranks().len() as u32);
        let choice = shares.first().map_or_else(|| self.choose(operation, bytes), |it| Ok(it.decision.choice()))?;
        Ok(Prediction {
            bytes,
            time_us,
            latency_us: latency_us.min(time_us),
            algbw_gb_s,
            busbw_gb_s,
            choice,
            rival: None,
            busy_us,
        })
    }

    /// The links that a predicted call keeps busiest.
    ///
    /// # Errors
    ///
    /// As [`Self::predict`].
    pub fn busiest(&self, operation: Operation, prediction: &Prediction) -> Result<Vec<BusyLink>> {
        let mut loads = Loads::new(&self.simulator.router);
        self.load(operation, prediction.bytes, 1.0, &mut loads)?;
        Ok(loads.busiest(&self.simulator.router, prediction.time_us))
    }

    /// Every message of a call, timed at the flow fidelity.
    ///
    /// # Errors
    ///
    /// As [`Self::choose`], or if there are over two million.
    pub fn flows(&self, operation: Operation, bytes: u64) -> Result<Vec<Flow>> {
        let shares = self.shares(operation, bytes)?;
        let count = count_flows(&shares, Fold::NONE);
        ensure!(count <= MAX_LISTED, "this call has about {count} flows, and at most {MAX_LISTED} can be listed");
        if shares.is_empty() || bytes == 0 {
            Ok(Vec::new())
        } else {
            self.run(&shares, Fold::NONE, &self.progress(operation, bytes), flows::list)
        }
    }

    /// Adds the bytes that `calls` such calls put on each link.
    pub(crate) fn load(&self, operation: Operation, bytes: u64, calls: f64, loads: &mut Loads) -> Result<()> {
        let Simulator { router, options, .. } = self.simulator;
        for share in self.shares(operation, bytes)? {
            let profile = self.profile(&share)?;
            let slowness = profile.pace(&options.constants, &share.call).slowness;
            let blocks = 1.0 / slowness[Medium::Blocks as usize];
            let has_blocks = blocks.is_finite() && router.cluster.gpu != Gpu::None;
            for &(link, load) in &profile.shares {
                let bytes = f64::from(load) * bytes as f64 * calls;
                let rate = router.rates[link as usize];
                match router.medium(link) {
                    Medium::Blocks if has_blocks => loads.add(link, bytes, rate * blocks),
                    Medium::Blocks => {}
                    Medium::Proxy => loads.add(link, bytes, rate / slowness[Medium::Proxy as usize]),
                    _ => loads.add(link, bytes, rate),
                }
            }
        }
        Ok(())
    }

    /// All of a call's analytical time that does not depend on the constants.
    #[cfg(feature = "studies")]
    pub(crate) fn prepare(&self, operation: Operation, bytes: u64) -> Result<(Call, Rc<Profile>)> {
        let share = self.shares(operation, bytes)?.pop().ok_or_else(|| error!("a call needs two ranks"))?;
        Ok((share.call.clone(), self.profile(&share)?))
    }

    fn shares(&self, operation: Operation, bytes: u64) -> Result<Vec<Share<'_>>> {
        ensure!(bytes <= MAX_BYTES, "a call of {bytes} bytes is over the limit of {MAX_BYTES}");
        let mut shares = Vec::new();
        for part in &self.parts {
            let request = self.request(part, operation, bytes);
            shares.push(self.share(part, &request, request.decide()?));
        }
        Ok(shares)
    }

    fn request<'b>(&'b self, part: &'b Part, operation: Operation, bytes: u64) -> Request<'b> {
        let cluster = self.simulator.cluster();
        Request { cluster, options: &self.simulator.options, host_map: &part.host_map, operation, bytes }
    }

    fn share<'b>(&self, part: &'b Part, request: &Request, decision: Decision) -> Share<'b> {
        let operation = request.operation;
        let source = Source { pattern: &decision.pattern, operation, host_map: &part.host_map, widening: 1 };
        let first = || Rc::new(Known { census: Census::new(&source), profile: Default::default() });
        let known = part.known.borrow_mut().entry((operation, decision.pattern.name())).or_insert_with(first).clone();
        let call = Call::new(request, &decision, known.census.chunks(), known.census.has_stages());
        Share { part, operation, decision, known, call }
    }

    fn lay(&self, share: &Share, fold: Fold) -> Result<(Rc<Graph>, Vec<Instance>)> {
        let pattern = &share.decision.pattern;
        let host_map = &*share.part.host_map;
        let operation = share.operation;
        let source = Source { pattern, operation, host_map, widening: self.simulator.options.widening() };
        let mut instances = Vec::new();
        let has_root = operation.collective().is_some_and(|it| it.has_root());
        let graph = self.simulator.graph(&source, fold)?;
        for order in 0..pattern.orders(host_map) {
            let members = host_map.turned(order, has_root);
            for &group in &share.part.groups {
                let gpus = members.iter().map(|&member| self.groups[group as usize][member as usize]).collect();
                instances.push(Instance::new(&self.simulator.router, &graph, [group, order], gpus)?);
            }
        }
        Ok((graph, instances))
    }

    fn place<'b>(&'b self, share: &Share, (graph, instances): &'b (Rc<Graph>, Vec<Instance>)) -> Placed<'b> {
        let pxn = self.simulator.cluster().pxn && self.simulator.options.library == Library::Nccl;
        let share = share.part.groups.len() as f64 / instances.len() as f64;
        Placed { router: &self.simulator.router, graph, instances, share, pxn }
    }

    fn profile(&self, share: &Share) -> Result<Rc<Profile>> {
        /// Up to so many messages are unrolled whole, and about so many are sampled where peers change with each
        /// repeat.
        const WHOLE: u64 = 1 << 14;
        const SAMPLED: u64 = 1 << 20;
        let build = || {
            let census = &share.known.census;
            let mut fold = Fold::NONE;
            if census.messages(fold) > WHOLE {
                fold.steady = 1;
            }
            if census.messages(fold) > SAMPLED {
                fold.striding = (SAMPLED as u32 / share.part.host_map.ranks()).max(8);
            }
            let count = census.messages(fold);
            let name = share.decision.pattern.name();
            let limit = Graph::LIMIT;
            ensure!(
                count <= limit,
                "{name} has about {count} distinct messages here, and either fidelity takes at most {limit}; simulate \
                 fewer GPUs, or name an algorithm with fewer messages, such as a ring, with --algorithm"
            );
            let laid = self.lay(share, fold)?;
            Profile::new(&self.place(share, &laid), &mut self.simulator.tallies.borrow_mut()).map(Rc::new)
        };
        share.known.profile.get_or_init(build).clone()
    }

    /// Merges as few of a ring's turns as will fit.
    fn fold_for_flows(&self, shares: &[Share]) -> Result<Fold> {
        let merged = (4..16).rev().map(|bits| Fold { steady: 1 << bits, ..Fold::NONE });
        [Fold::NONE].into_iter().chain(merged).find(|&fold| count_flows(shares, fold) <= MAX_FLOWS).ok_or_else(|| {
            let count = count_flows(shares, Fold::NONE);
            error!(
                "this call has about {count} flows, which is too many for the flow fidelity; use --fidelity analytical"
            )
        })
    }

    fn run<T>(
        &self,
        shares: &[Share],
        fold: Fold,
        progress: &dyn Fn(f64),
        read: fn(&[Job], &[Spans]) -> Result<T>,
    ) -> Result<T> {
        let options = &self.simulator.options;
        let laid = shares.iter().map(|share| self.lay(share, fold)).collect::<Result<Vec<_>>>()?;
        let mut jobs = Vec::new();
        for (share, laid) in shares.iter().zip(&laid) {
            let pace = self.profile(share)?.pace(&options.constants, &share.call);
            jobs.push(Job { placed: self.place(share, laid), call: &share.call, pace });
        }
        let spans = events::run(&jobs, &mut self.simulator.tallies.borrow_mut()[0], progress)?;
        read(&jobs, &spans)
    }
}

fn count_flows(shares: &[Share], fold: Fold) -> u64 {
    let count = |Share { part, decision, known, call, .. }: &Share| {
        let runs = part.groups.len() as u64 * u64::from(decision.pattern.orders(&part.host_map) * call.segments);
        known.census.messages(fold).saturating_mul(runs)
    };
    shares.iter().map(count).fold(0, u64::saturating_add)
}

fn end_us(jobs: &[Job], spans: &[Spans]) -> Result<f64> {
    let instances = jobs.iter().flat_map(|job| (0..job.placed.instances.len()).map(move |at| (job, at)));
    let mut last = 0.0_f64;
    for ((job, instance), spans) in instances.zip(spans) {
        job.times(instance, spans, |_, _, [_, end]| last = last.max(end))?;
    }
    Ok(last)
}
