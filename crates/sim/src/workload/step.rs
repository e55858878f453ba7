//! Runs a workload's stages side by side, event by event.
//!
//! Each distinct call is timed once, with all of a stage's groups making it. Calls that are under way together then
//! share the stage's NVLinks and its fabric, each in proportion to how busy it would keep them alone. A stage
//! ends no sooner than these two have carried all its calls, also those that ran beside computation.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use serde::Serialize;

use super::pipeline::{Pass, passes};
use super::{Action, Call, Overlap, Task, Workload};
use crate::error::ensure;
use crate::loads::Loads;
use crate::sharing::Sharing;
use crate::{Axis, BusyLink, Operation, Prediction, Result, Simulator, Team};

/// The most tasks that all stages run in a step, and the most that are traced.
const MAX_TASKS: u64 = 50_000_000;
const MAX_TRACED: u64 = 2_000_000;
/// The ratio by which equal times may differ through rounding.
const ROUNDING: f64 = 1.0 + 1e-5;

/// Where a stage's time goes, in microseconds. The parts add up to the step.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Breakdown {
    /// Computing.
    pub compute_us: f64,
    /// Waiting for each kind of group. For the pipeline that is the bubble and the sends.
    pub exposed_us: BTreeMap<Axis, f64>,
}

/// All calls of one kind and size.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CallTotal {
    /// Who makes them.
    pub group: Axis,
    /// What they do.
    pub collective: Operation,
    /// How many the stage makes.
    pub count: u64,
    /// One of them, with nothing else under way.
    #[serde(flatten)]
    pub alone: Prediction,
    /// What they all took in the step. Of a call that overlaps a layer's computation, only the rest counts.
    pub total_us: f64,
}

/// Something that a stage does, for a timeline.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Span {
    /// Who does it.
    pub stage: u32,
    /// The layer's name.
    pub name: Rc<str>,
    /// The group and the collective, unless it is computation.
    pub call: Option<(Axis, Operation)>,
    /// Whether it runs beside computation.
    pub is_background: bool,
    /// Its start and its end.
    pub times_us: [f64; 2],
}

/// What a step takes.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// Until the last stage ends.
    pub total_us: f64,
    /// How many pass the pipeline.
    pub microbatches: u32,
    /// The stage that waits least for others.
    pub busiest_stage: usize,
    /// Every stage's time.
    pub stages: Vec<Breakdown>,
    /// The busiest stage's calls, the costliest first.
    pub calls: Vec<CallTotal>,
    /// Over the whole step.
    pub links: Vec<BusyLink>,
    /// For each stage, when each of its passes starts and ends, and whether it goes backward.
    #[serde(skip)]
    pub passes: Vec<Vec<([f64; 2], bool)>>,
    /// Every task, if asked for.
    #[serde(skip)]
    pub spans: Vec<Span>,
}

/// A call of one stage. Only a send can go backward.
type Key = (Call, bool);

/// What a stage waits for.
#[derive(Clone, Copy, PartialEq)]
enum Wait {
    Nothing,
    Own,
    Neighbour,
    Background,
    /// For links that were given more beside computation than they could carry.
    Links,
    End,
}

struct Stage<'a> {
    number: u32,
    slowness: f64,
    passes: Vec<Pass>,
    /// Zero before the passes, and past their number after them.
    section: usize,
    task: usize,
    wait: Wait,
    since: f64,
    /// The sends that have arrived for forward and for backward passes, and are yet to be used.
    arrived: [u32; 2],
    /// What the stage itself is doing, and then each kind of group's calls, of which the first is under way.
    tracks: Vec<VecDeque<(Rc<str>, Option<Key>)>>,
    teams: BTreeMap<(Axis, bool), Team<'a>>,
    calls: BTreeMap<Key, CallTotal>,
    breakdown: Breakdown,
    times: Vec<([f64; 2], bool)>,
}

struct Run<'a> {
    workload: &'a Workload,
    simulator: &'a Simulator<'a>,
    /// Tagged with the stage and the track. A stage has two links: its NVLinks, and its fabric.
    sharing: Sharing<(u32, usize)>,
}

impl Workload {
    /// The groups of one stage. For the pipeline they are pairs, each a rank and the one that it sends to.
    pub(crate) fn groups(&self, stage: u32, axis: Axis, is_backward: bool) -> Vec<Vec<u32>> {
        let world = self.parallelism.world();
        let size = world / self.parallelism.size(Axis::Pipeline);
        let ranks = stage * size..(stage + 1) * size;
        let ahead = if is_backward { world - size } else { size };
        match axis {
            Axis::Pipeline => ranks.map(|rank| vec![rank, (rank + ahead) % world]).collect(),
            _ => self.parallelism.groups(axis, ranks),
        }
    }

    /// Simulates the step on the cluster's first GPUs. `trace` keeps [every task](Step::spans).
    ///
    /// # Errors
    ///
    /// If the cluster is too small, or the step or one of its calls too large.
    pub fn run<'a>(&'a self, simulator: &'a Simulator<'a>, trace: bool) -> Result<Step> {
        let (run, stages, spans) = self.play(simulator, trace)?;
        run.sum_up(stages, spans, true)
    }

    /// The same without the links and the rivals of calls, which take long to find.
    pub(crate) fn run_briefly<'a>(&'a self, simulator: &'a Simulator<'a>) -> Result<Step> {
        let (run, stages, spans) = self.play(simulator, false)?;
        run.sum_up(stages, spans, false)
    }

    /// The number of its tasks, unless they are too many.
    pub(crate) fn admit(&self, trace: bool) -> Result<u64> {
        let count = self.parallelism.size(Axis::Pipeline);
        let each: usize = self.parts.iter().map(|part| 2 + part[0].len() + part[1].len()).sum();
        let tasks = each as u64 * u64::from(self.microbatches)
            + (self.before.len() + self.after.len()) as u64 * u64::from(count);
        let (limit, verb) = if trace { (MAX_TRACED, "traced") } else { (MAX_TASKS, "simulated") };
        ensure!(tasks <= limit, "the step has {tasks} tasks, and at most {limit} can be {verb}; lower the batch");
        Ok(tasks)
    }

    fn play<'a>(&'a self, simulator: &'a Simulator<'a>, trace: bool) -> Result<(Run<'a>, Vec<Stage<'a>>, Vec<Span>)> {
        let world = self.parallelism.world();
        let gpus = simulator.cluster().gpus();
        let count = self.parallelism.size(Axis::Pipeline);
        ensure!(world <= gpus, "the workload has {world} ranks, but the cluster has {gpus} GPUs");
        let tasks = self.admit(trace)?;

        let mut run = Run { workload: self, simulator, sharing: Sharing::new(2 * count as usize, 0.0) };
        let mut stages: Vec<_> = (0..count).map(|number| run.stage(number)).collect();
        run.time_calls(&mut stages)?;
        let mut ended = Vec::new();
        let mut spans = Vec::new();
        let mut done = 0;
        stages.iter_mut().for_each(|stage| run.proceed(stage));
        loop {
            run.sharing.advance(&mut ended);
            if ended.is_empty() {
                break;
            }
            for ((number, track), started) in ended.drain(..) {
                let stage = &mut stages[number as usize];
                let now = run.sharing.now;
                let (name, key) = stage.tracks[track].pop_front().expect("what ends was under way");
                let call = key.map(|(call, _)| (call.axis, call.operation));
                spans.extend(trace.then_some(Span {
                    stage: number,
                    name,
                    call,
                    is_background: track > 0,
                    times_us: [started, now],
                }));
                run.end(stage, track, key, now - started);
                if let Some((Call { axis: Axis::Pipeline, .. }, is_backward)) = key {
                    let next = &mut stages[((number + if is_backward { count - 1 } else { 1 }) % count) as usize];
                    next.arrived[usize::from(is_backward)] += 1;
                    if next.wait == Wait::Neighbour {
                        next.resume(Some(Axis::Pipeline), now);
                        run.proceed(next);
                    }
                }
                done += 1;
                if done % 1024 == 0 {
                    (simulator.options.progress)("the step", f64::from(done) / tasks as f64);
                }
            }
        }
        assert!(stages.iter().all(|stage| stage.wait == Wait::End), "1F1B completes");
        Ok((run, stages, spans))
    }
}

impl Stage<'_> {
    /// Ends a wait, and books it on a kind of group or on computation.
    fn resume(&mut self, axis: Option<Axis>, now: f64) {
        let Breakdown { compute_us, exposed_us } = &mut self.breakdown;
        *axis.map_or(compute_us, |axis| exposed_us.entry(axis).or_default()) += now - self.since;
        self.wait = Wait::Nothing;
        self.since = now;
    }

    /// How long the busier of its two links needs for all calls so far, and the kind of call that needs most of that.
    fn link_time(&self) -> Option<(f64, Key)> {
        let of_medium = |medium: usize| {
            let busy_us = |total: &CallTotal| total.count as f64 * total.alone.busy_us[medium].min(total.alone.time_us);
            let collectives = self.calls.iter().filter(|(key, _)| key.0.axis != Axis::Pipeline);
            let (&heaviest, _) = collectives.max_by(|one, other| busy_us(one.1).total_cmp(&busy_us(other.1)))?;
            Some((self.calls.values().map(busy_us).sum::<f64>(), heaviest))
        };
        [0, 1].into_iter().filter_map(of_medium).max_by(|one, other| one.0.total_cmp(&other.0))
    }

    fn has_background(&self) -> bool {
        Axis::ALL.iter().any(|&axis| axis != Axis::Pipeline && !self.tracks[track_of(axis)].is_empty())
    }
}

fn track_of(axis: Axis) -> usize {
    1 + axis as usize
}

impl<'a> Run<'a> {
    fn stage(&self, number: u32) -> Stage<'a> {
        let Workload { parallelism, parts, microbatches, .. } = self.workload;
        let stages = parallelism.size(Axis::Pipeline);
        let is_own = |gpu: u32| gpu < parallelism.world() && parallelism.index(Axis::Pipeline, gpu) == number;
        let slow = self.simulator.cluster().slow.iter().filter(|&&(gpu, _)| is_own(gpu));
        Stage {
            number,
            slowness: slow.map(|&(_, factor)| factor).fold(1.0, f64::max),
            passes: passes(number, stages, parts.len() as u32 / stages, *microbatches),
            section: 0,
            task: 0,
            wait: Wait::Nothing,
            since: 0.0,
            arrived: [0; 2],
            tracks: vec![VecDeque::new(); 1 + Axis::ALL.len()],
            teams: BTreeMap::new(),
            calls: BTreeMap::new(),
            breakdown: Breakdown { compute_us: 0.0, exposed_us: Axis::ALL.iter().map(|&axis| (axis, 0.0)).collect() },
            times: Vec::new(),
        }
    }

    fn is_needed(&self, call: &Call) -> bool {
        call.bytes > 0 && self.workload.parallelism.size(call.axis) > 1
    }

    /// The distinct calls of a stage.
    fn keys(&self, number: u32) -> BTreeSet<Key> {
        let Workload { parallelism, parts, before, after, boundary_bytes, .. } = self.workload;
        let own = (number as usize..parts.len()).step_by(parallelism.size(Axis::Pipeline) as usize);
        let tasks = own.clone().flat_map(|at| parts[at].iter().flatten()).chain(before).chain(after);
        let calls = tasks.filter_map(|task| match task.action {
            Action::Block(call, _) | Action::Start(call) | Action::StartLast(call) => Some((call, false)),
            _ => None,
        });
        let send = Call { axis: Axis::Pipeline, operation: Operation::Send, bytes: *boundary_bytes };
        let sends =
            own.flat_map(|at| [(at + 1 < parts.len()).then_some((send, false)), (at > 0).then_some((send, true))]);
        calls.filter(|(call, _)| self.is_needed(call)).chain(sends.flatten()).collect()
    }

    /// Times each distinct call by itself, once it is clear that none is too large.
    fn time_calls(&self, stages: &mut [Stage<'a>]) -> Result<()> {
        let keys: Vec<_> =
            (0..stages.len()).flat_map(|at| self.keys(at as u32).into_iter().map(move |key| (at, key))).collect();
        for &(at, (Call { axis, operation, bytes }, is_backward)) in &keys {
            let team = || Team::new(self.simulator, self.workload.groups(at as u32, axis, is_backward));
            stages[at].teams.entry((axis, is_backward)).or_insert_with(team).admit(operation, bytes)?;
        }
        for (done, &(at, key @ (Call { axis, operation, bytes }, is_backward))) in keys.iter().enumerate() {
            let progress =
                |part: f64| (self.simulator.options.progress)("the calls", (done as f64 + part) / keys.len() as f64);
            progress(0.0);
            let alone = stages[at].teams[&(axis, is_backward)].time(operation, bytes, &progress)?;
            stages[at]
                .calls
                .insert(key, CallTotal { group: axis, collective: operation, count: 0, alone, total_us: 0.0 });
        }
        Ok(())
    }

    /// Does a stage's tasks until it has to wait.
    fn proceed(&mut self, stage: &mut Stage<'a>) {
        let workload = self.workload;
        let now = self.sharing.now;
        let last_part = workload.parts.len() as u32 - 1;
        while stage.wait == Wait::Nothing {
            let Some(&Pass { microbatch, part, is_backward }) = stage.passes.get(stage.section.wrapping_sub(1)) else {
                match if stage.section == 0 { &workload.before } else { &workload.after }.get(stage.task) {
                    Some(task) => self.perform(stage, task, true),
                    None if stage.section == 0 => (stage.section, stage.task) = (1, 0),
                    None if stage.has_background() => stage.wait = Wait::Background,
                    None => self.finish(stage),
                }
                continue;
            };
            let way = usize::from(is_backward);
            let [first, last] = if is_backward { [last_part, 0] } else { [0, last_part] };
            if stage.times.len() < stage.section {
                if part != first && stage.arrived[way] == 0 {
                    stage.wait = Wait::Neighbour;
                    break;
                }
                stage.arrived[way] -= u32::from(part != first);
                stage.times.push(([now; 2], is_backward));
            }
            if let Some(task) = workload.parts[part as usize][way].get(stage.task) {
                self.perform(stage, task, microbatch + 1 == workload.microbatches);
                continue;
            }
            if part != last {
                let send = Call { axis: Axis::Pipeline, operation: Operation::Send, bytes: workload.boundary_bytes };
                let name = format!("{} of microbatch {microbatch}", ["activations", "gradients"][way]);
                self.queue(stage, track_of(Axis::Pipeline), name.into(), (send, is_backward));
            }
            stage.times[stage.section - 1].0[1] = now;
            stage.section += 1;
            stage.task = 0;
        }
    }

    /// Ends a stage, once its links have had the time for all its calls.
    fn finish(&mut self, stage: &mut Stage<'a>) {
        let now = self.sharing.now;
        stage.wait = Wait::End;
        if let Some((link_us, key)) = stage.link_time().filter(|&(link_us, _)| link_us > now * ROUNDING) {
            stage.tracks[0].push_back(("calls that the links had no time for".into(), Some(key)));
            self.sharing.start((stage.number, 0), 1.0, link_us - now, &[]);
            stage.wait = Wait::Links;
        }
    }

    fn perform(&mut self, stage: &mut Stage<'a>, Task { name, action }: &Task, is_last: bool) {
        match *action {
            Action::Join if stage.has_background() => {
                stage.wait = Wait::Background;
                return;
            }
            Action::Compute(time_us) if time_us > 0.0 => {
                stage.tracks[0].push_back((name.clone(), None));
                self.sharing.start((stage.number, 0), 1.0, time_us * stage.slowness, &[]);
                stage.wait = Wait::Own;
            }
            Action::Block(call, overlap) if self.is_needed(&call) => {
                stage.tracks[0].push_back((name.clone(), Some((call, false))));
                self.launch(stage, 0, overlap);
                stage.wait = Wait::Own;
            }
            Action::StartLast(_) if !is_last => {}
            Action::Start(call) | Action::StartLast(call) if self.is_needed(&call) => {
                self.queue(stage, track_of(call.axis), name.clone(), (call, false));
            }
            _ => {}
        }
        stage.task += 1;
    }

    fn queue(&mut self, stage: &mut Stage<'a>, track: usize, name: Rc<str>, key: Key) {
        stage.tracks[track].push_back((name, Some(key)));
        if stage.tracks[track].len() == 1 {
            self.launch(stage, track, Overlap::default());
        }
    }

    fn launch(&mut self, stage: &Stage, track: usize, overlap: Overlap) {
        if let Some((_, Some(key))) = stage.tracks[track].front() {
            let Prediction { time_us, busy_us, .. } = stage.calls[key].alone;
            let link = |medium: usize| (2 * stage.number + medium as u32, (busy_us[medium] / time_us).min(1.0) as f32);
            let links: Vec<_> = [0, 1].into_iter().map(link).filter(|&(_, weight)| weight > 0.0).collect();
            let exposed_us = overlap.exposed_us(time_us);
            self.sharing.start(
                (stage.number, track),
                exposed_us,
                exposed_us,
                if exposed_us > 0.0 { &links } else { &[] },
            );
        }
    }

    fn end(&mut self, stage: &mut Stage<'a>, track: usize, key: Option<Key>, time_us: f64) {
        if let Some(total) = key.and_then(|key| stage.calls.get_mut(&key)) {
            total.count += u64::from(track > 0 || stage.wait != Wait::Links);
            total.total_us += time_us;
        }
        self.launch(stage, track, Overlap::default());
        if track == 0 || (stage.wait == Wait::Background && track != track_of(Axis::Pipeline)) {
            stage.resume(key.map(|(call, _)| call.axis), self.sharing.now);
            self.proceed(stage);
        }
    }

    fn sum_up(&self, mut stages: Vec<Stage>, spans: Vec<Span>, is_detailed: bool) -> Result<Step> {
        let total_us = self.sharing.now;
        let mut loads = Loads::new(&self.simulator.router);
        for stage in &mut stages {
            stage.resume(Some(Axis::Pipeline), total_us);
            for (&(call, is_backward), total) in stage.calls.iter().filter(|_| is_detailed) {
                stage.teams[&(call.axis, is_backward)].load(
                    call.operation,
                    call.bytes,
                    total.count as f64,
                    &mut loads,
                )?;
            }
        }
        let bubble = |at: &usize| stages[*at].breakdown.exposed_us[&Axis::Pipeline] as f32;
        let busiest_stage = (0..stages.len()).min_by(|one, other| bubble(one).total_cmp(&bubble(other))).unwrap_or(0);
        let Stage { teams, calls, .. } = &mut stages[busiest_stage];
        for (&(call, is_backward), total) in calls.iter_mut().filter(|_| is_detailed) {
            total.alone.rival = teams[&(call.axis, is_backward)].rival(call.operation, &total.alone)?;
        }
        let mut calls = Vec::<CallTotal>::new();
        for call in std::mem::take(&mut stages[busiest_stage].calls).into_values() {
            // Sends forward and backward are one row.
            match calls.last_mut().filter(|last| last.group == Axis::Pipeline && call.group == Axis::Pipeline) {
                Some(last) => (last.count, last.total_us) = (last.count + call.count, last.total_us + call.total_us),
                None => calls.push(call),
            }
        }
        calls.sort_by(|one, other| other.total_us.total_cmp(&one.total_us));
        let (stages, passes) = stages.into_iter().map(|stage| (stage.breakdown, stage.times)).unzip();
        let microbatches = self.workload.microbatches;
        let links = loads.busiest(&self.simulator.router, total_us);
        Ok(Step { total_us, microbatches, busiest_stage, stages, calls, links, passes, spans })
    }
}
