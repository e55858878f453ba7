//! The analytical fidelity: the load on the busiest links, a level at a time, and the longest chain of hops.
//!
//! Loads are in proportion to the bytes, so one [`Profile`] serves every size and protocol.

use std::hash::Hasher;

use rustc_hash::{FxHashSet, FxHasher};

use crate::cluster::MEDIA;
use crate::pace::{Call, Hops, Pace};
use crate::placed::Placed;
use crate::sharing::Sharing;
use crate::{Constants, Result};

/// Levels in a row that are alike.
#[derive(PartialEq)]
struct Level {
    /// The lowest lane at work, which names the stage.
    lane: u8,
    /// By medium, the microseconds that the busiest link takes for each byte of the buffer.
    loads: [f32; MEDIA],
    /// How many turns cross between hosts.
    turns: f32,
    /// The largest message's share of the buffer.
    share: f32,
}

/// The levels of one lane, by themselves.
#[derive(Default)]
struct Stage {
    lane: u8,
    time_us: f64,
    loads: [f64; MEDIA],
    share: f64,
}

pub(crate) struct Profile {
    levels: Vec<(Level, f64)>,
    /// The bytes on each link that is used, for each byte of the buffer.
    pub shares: Vec<(u32, f32)>,
    /// As a level's loads, over the whole call.
    pub loads: [f64; MEDIA],
    chain: Hops,
}

/// A sum for each link, with a list of the links in use, so that draining visits only those.
pub(crate) struct Tally {
    sums: Vec<f64>,
    used: Vec<u32>,
}

impl Tally {
    pub fn new(links: usize) -> Self {
        Self { sums: vec![0.0; links], used: Vec::new() }
    }

    pub fn add(&mut self, link: u32, amount: f64) {
        let sum = &mut self.sums[link as usize];
        if *sum == 0.0 && amount > 0.0 {
            self.used.push(link);
        }
        *sum += amount;
    }

    /// Leaves it empty.
    pub fn drain(&mut self) -> impl Iterator<Item = (u32, f64)> {
        self.used.drain(..).map(|link| (link, std::mem::take(&mut self.sums[link as usize])))
    }
}

impl Profile {
    pub fn new(placed: &Placed, [tally, totals]: &mut [Tally; 2]) -> Result<Self> {
        let Placed { router, graph, instances, share, .. } = *placed;
        let busiest = |loads: &mut [f64; MEDIA], link: u32, bytes: f64| {
            let load = &mut loads[router.medium(link) as usize];
            *load = load.max(bytes / router.rates[link as usize]);
        };
        let mut levels = Vec::<(Level, f64)>::new();
        let mut uses = Vec::new();
        // Instances whose hops hash alike have the same chains.
        let mut marks = vec![FxHasher::default(); instances.len()];
        for level in 0..graph.levels.len() {
            let mut lane = u8::MAX;
            let mut loads = [0.0; MEDIA];
            let mut turns = 0.0_f32;
            let mut largest = f32::MIN_POSITIVE;
            for (instance, mark) in instances.iter().zip(&mut marks) {
                for &message in graph.levels.of(level).iter().flat_map(|&stream| graph.streams.of(stream)) {
                    let message = &graph.messages[message as usize];
                    let hops = placed.route(instance, message, &mut uses)?;
                    mark.write_u32((hops.typical_us() as f32).to_bits());
                    if hops.is_far() {
                        turns = turns.max(message.turns);
                    }
                    lane = lane.min(message.lane);
                    largest = largest.max(message.share);
                    uses.drain(..).for_each(|it| tally.add(it.link, f64::from(it.weight * message.share) * share));
                }
            }
            for (link, bytes) in tally.drain() {
                busiest(&mut loads, link, bytes);
                totals.add(link, bytes);
            }
            let level = Level { lane, loads: loads.map(|load| load as f32), turns, share: largest };
            match levels.last_mut().filter(|(last, _)| *last == level) {
                Some((_, count)) => *count += 1.0,
                None => levels.push((level, 1.0)),
            }
        }
        let mut loads = [0.0; MEDIA];
        let shares = totals.drain().inspect(|&(link, bytes)| busiest(&mut loads, link, bytes));
        let shares = shares.map(|(link, bytes)| (link, bytes as f32)).collect();
        let mut seen = FxHashSet::default();
        let mut chain = Hops::default();
        for (instance, _) in instances.iter().zip(marks).filter(|(_, mark)| seen.insert(mark.finish())) {
            let hops = placed.hops(instance)?;
            let chains = graph.chains(|message| hops[message as usize], Hops::typical_us);
            let longer = |one: Hops, other: Hops| if other.typical_us() >= one.typical_us() { other } else { one };
            chain = chains.into_iter().fold(chain, longer);
        }
        Ok(Self { levels, shares, loads, chain })
    }

    /// The pace of a call that has this profile.
    pub fn pace(&self, constants: &Constants, call: &Call) -> Pace {
        Pace::new(constants, call, &self.chain)
    }

    /// The time of such a call.
    pub fn time_us(&self, constants: &Constants, call: &Call) -> f64 {
        let pace = self.pace(constants, call);
        self.latency_us(&pace) + self.transfer_us(call, &pace)
    }

    /// The launch and the hops.
    pub fn latency_us(&self, pace: &Pace) -> f64 {
        pace.launch_us + pace.latency_us(&self.chain)
    }

    pub fn transfer_us(&self, call: &Call, pace: &Pace) -> f64 {
        let times = |loads: [f64; MEDIA]| -> [f64; MEDIA] {
            std::array::from_fn(|medium| loads[medium] * pace.slowness[medium] * call.bytes)
        };
        let level_us = |(level, count): &(Level, f64)| {
            let least = f64::from(level.turns) * f64::from(call.segments) * pace.gap_us;
            count * times(level.loads.map(f64::from)).into_iter().fold(least, f64::max)
        };
        if call.segments == 1 {
            return self.levels.iter().map(level_us).sum();
        }
        let mut stages = Vec::<Stage>::new();
        for run @ (level, count) in &self.levels {
            let at = stages.iter().position(|stage| stage.lane == level.lane).unwrap_or(stages.len());
            stages.resize_with(stages.len().max(at + 1), || Stage { lane: level.lane, ..Stage::default() });
            stages[at].time_us += level_us(run);
            stages[at].share += count * f64::from(level.share);
            (0..MEDIA).for_each(|medium| stages[at].loads[medium] += count * f64::from(level.loads[medium]));
        }
        overlapped_us(&stages, times(self.loads), call.segments)
    }
}

/// Passes segments through stages. Each medium is one link that is busy for `busy_us` in all, and the stages share it.
fn overlapped_us(stages: &[Stage], busy_us: [f64; MEDIA], segments: u32) -> f64 {
    let links = |stage: &Stage| {
        let part = |medium: usize| stage.loads[medium] / stages.iter().map(|stage| stage.loads[medium]).sum::<f64>();
        let link = |medium: usize| (medium as u32, (busy_us[medium] * part(medium) / stage.share) as f32);
        (0..MEDIA).map(link).filter(|&(_, weight)| weight > 0.0).collect::<Vec<_>>()
    };
    let links = Vec::from_iter(stages.iter().map(links));
    let mut sharing = Sharing::new(MEDIA, 0.0);
    let mut ended = Vec::new();
    let mut begun = vec![0; stages.len()];
    let mut done = vec![0; stages.len()];
    while done.last().is_some_and(|&done| done < segments) {
        for (at, stage) in stages.iter().enumerate() {
            if begun[at] == done[at] && begun[at] < at.checked_sub(1).map_or(segments, |before| done[before]) {
                begun[at] += 1;
                sharing.start(at, stage.share / f64::from(segments), stage.time_us / f64::from(segments), &links[at]);
            }
        }
        sharing.advance(&mut ended);
        ended.drain(..).for_each(|(at, _)| done[at] += 1);
    }
    sharing.now
}
