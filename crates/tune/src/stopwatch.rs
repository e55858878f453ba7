//! Times calls on all ranks at once. Every rank gets the same readings, and so takes the same decisions.

use std::time::Instant;

use tutti_plan::Choice;
use tutti_plan::{Hierarchy, Query, Stage};
use tutti_runtime::{Call, Communicator, DataType, Operation};

use crate::Result;

/// The most nanoseconds that are spent on letting the engine find its way to copy for one event.
const TRIAL_NS: f64 = 100e6;
/// A call that takes more nanoseconds than this needs no others to warm it up.
const WARM_NS: f64 = 2e6;

/// A call to be timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// Who makes it: [`EVERYBODY`], or teams from [`Stopwatch::teams`].
    pub teams: usize,
    pub query: Query,
}

/// All ranks of the group, as one team.
pub const EVERYBODY: usize = 0;

pub trait Stopwatch {
    /// A number for the teams that run a stage side by side, which is the same for any stage with the same teams.
    fn teams(&mut self, hierarchy: &Hierarchy, stage: &Stage) -> Result<usize>;

    /// Into how many segments a call of everybody is cut.
    fn segments(&mut self, query: &Query, choice: &Choice) -> Result<usize>;

    /// Readies the ranks for an event, and returns roughly the nanoseconds of a call.
    fn prepare(&mut self, event: Event, choice: &Choice) -> Result<f64>;

    /// The nanoseconds a call on the slowest rank, over that many calls back to back, after `warming` others.
    fn time(&mut self, event: Event, choice: &Choice, warming: u32, calls: u32) -> Result<f64>;

    /// The seconds from the start of the command to the latest reading.
    fn seconds(&self) -> f64;

    /// The same as [`Self::time`], for about `span` nanoseconds of calls that take about `expected`.
    fn sample(&mut self, event: Event, choice: &Choice, expected: f64, span: f64) -> Result<f64> {
        let calls = (span / expected).clamp(1.0, 1e5) as u32;
        self.time(event, choice, if expected < WARM_NS { calls.div_ceil(8) } else { 0 }, calls)
    }
}

/// The greatest of each value over all ranks, which none gets before all have given theirs.
pub fn greatest<const N: usize>(comm: &Communicator, mut values: [u64; N]) -> Result<[u64; N]> {
    let call = Call::allreduce(DataType::U64, Operation::Max, &mut values);
    // SAFETY: the buffer has `N` elements, and outlives the call.
    unsafe { comm.run(&call) }?;
    Ok(values)
}

/// Buffers start on a cache line, so that times do not depend on the allocator's luck.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[allow(dead_code, reason = "used through pointers")] [u8; 64]);

/// The stopwatch of a real job.
pub struct Clock<'a> {
    /// The ranks of all groups.
    participants: &'a Communicator,
    group: &'a Communicator,
    /// Every rank's team, and the communicator of this rank's.
    teams: Vec<(Vec<Option<u32>>, Option<Communicator>)>,
    buffers: [Vec<CacheLine>; 2],
    /// The event that the ranks are ready for, and its rough time.
    prepared: Option<(Event, f64)>,
    started: Instant,
    seconds: f64,
}

impl<'a> Clock<'a> {
    pub fn new(participants: &'a Communicator, group: &'a Communicator, started: Instant) -> Result<Self> {
        let teams = vec![(vec![Some(0); group.size()], Some(group.clone()))];
        let mut this =
            Self { participants, group, teams, buffers: Default::default(), prepared: None, started, seconds: 0.0 };
        this.agree(0)?;
        Ok(this)
    }

    fn agree(&mut self, nanoseconds: u64) -> Result<f64> {
        let [slowest, elapsed] = greatest(self.participants, [nanoseconds, self.started.elapsed().as_micros() as u64])?;
        self.seconds = elapsed as f64 / 1e6;
        Ok(slowest.max(1) as f64)
    }

    /// This rank's team and its call, with a choice imposed, unless the rank has no part in the event.
    fn bind(&mut self, Event { teams, query }: Event, choice: Option<&Choice>) -> Result<Option<Bound>> {
        let Some(team) = self.teams[teams].1.clone() else { return Ok(None) };
        let call = unbound(&query);
        let bytes = call.count * size_of::<f32>() * query.ranks.pow(query.collective.has_blocks().into()) as usize;
        for buffer in &mut self.buffers {
            let lines = bytes.div_ceil(size_of::<CacheLine>()).max(1);
            if buffer.len() < lines {
                *buffer = Vec::new();
                buffer
                    .try_reserve_exact(lines)
                    .map_err(|_| format!("cannot allocate a buffer of {bytes} bytes; lower -e"))?;
                buffer.resize(lines, CacheLine([0; _]));
            }
        }
        let [input, output] = self.buffers.each_mut().map(|buffer| buffer.as_mut_ptr().cast::<u8>());
        let call = Call { input, output, ..call };
        team.impose(choice.map(|choice| (query.collective, choice.clone())))?;
        let trial_calls = team.explain(&call)?.trial_calls as u32;
        Ok(Some(Bound { team, call, trial_calls }))
    }
}

/// A call of f32 on a team of at most `query.ranks`.
fn unbound(query: &Query) -> Call {
    let blocks = if query.collective.has_blocks() { query.ranks as usize } else { 1 };
    let count = (query.bytes as usize / size_of::<f32>() / blocks).max(query.bytes.min(1) as usize);
    Call::new(query.collective, DataType::F32, Operation::Sum, count)
}

/// A call on the clock's buffers. It is dropped before the next is made.
struct Bound {
    team: Communicator,
    call: Call,
    trial_calls: u32,
}

impl Bound {
    fn repeat(&self, calls: u32) -> Result<()> {
        // SAFETY: the buffers have room for the largest team's call, and only `bind` replaces them.
        Ok((0..calls).try_for_each(|_| unsafe { self.team.run(&self.call) })?)
    }
}

impl Stopwatch for Clock<'_> {
    fn teams(&mut self, hierarchy: &Hierarchy, stage: &Stage) -> Result<usize> {
        let placement = &self.group.selection().placement;
        let labels: Vec<_> = (0..placement.ranks()).map(|rank| placement.team(hierarchy, stage, rank)).collect();
        if let Some(known) = self.teams.iter().position(|(known, _)| *known == labels) {
            return Ok(known);
        }
        let team = self.group.split(labels[self.group.rank()], 0)?;
        self.teams.push((labels, team));
        Ok(self.teams.len() - 1)
    }

    fn segments(&mut self, query: &Query, choice: &Choice) -> Result<usize> {
        self.group.impose(Some((query.collective, choice.clone())))?;
        Ok(self.group.explain(&unbound(query))?.segments)
    }

    fn prepare(&mut self, event: Event, choice: &Choice) -> Result<f64> {
        if let Some((_, rough)) = self.prepared.filter(|(known, _)| *known == event) {
            return Ok(rough);
        }
        // The first call makes links and touches memory.
        let mut rough = self.time(event, choice, 0, 1)?;
        if rough < 5.0 * WARM_NS {
            rough = self.time(event, choice, 0, 1)?;
        }
        if let Some(bound) = self.bind(event, None)?.filter(|it| f64::from(it.trial_calls) * rough < TRIAL_NS) {
            bound.repeat(bound.trial_calls)?;
        }
        if rough < WARM_NS / 20.0 {
            rough = self.sample(event, choice, rough, WARM_NS / 10.0)?;
        }
        self.prepared = Some((event, rough));
        Ok(rough)
    }

    fn time(&mut self, event: Event, choice: &Choice, warming: u32, calls: u32) -> Result<f64> {
        let bound = self.bind(event, Some(choice))?;
        bound.iter().try_for_each(|bound| bound.repeat(warming))?;
        self.agree(0)?;
        let start = Instant::now();
        bound.iter().try_for_each(|bound| bound.repeat(calls))?;
        Ok(self.agree(start.elapsed().as_nanos() as u64)? / f64::from(calls))
    }

    fn seconds(&self) -> f64 {
        self.seconds
    }
}
