//! Finds the best choice for every size from a few timings, by the method of HAN (Luo et al., IEEE Cluster 2020).
//!
//! 1. Each stage of a hierarchy is timed *alone*, in its own teams and on at most a segment. That picks its algorithm
//!    whatever the other stages use, so their combinations are never tried; and the sum of the stages predicts
//!    which shapes are worth running.
//! 2. Those, and the flat algorithms, are timed with their stages *overlapped*, on one segment and on a pipeline of a
//!    few. Overlapped stages share a thread and a memory bus, so this is neither the sum nor the longest of them.
//! 3. A call takes the time to fill and drain its pipeline, and a steady time for each segment. That is a straight
//!    line in the size, so two timed sizes, the *probes*, predict all between and beyond them.

use tutti_plan::Choice;
use tutti_plan::{Algorithm, Collective, Hierarchy, Query, Strategy};

use crate::Result;
use crate::candidates::{Candidates, distinct, plain};
use crate::paired_timing::{Effort, MARGIN, SAMPLE_NS, least, time_in_turns, winner};
use crate::stopwatch::{EVERYBODY, Event, Stopwatch};

/// The factor between probes.
const STRIDE: u64 = 8;
/// The largest probe is a pipeline of this many bytes, or of `BLOCK_BYTES` for each rank if that is more.
const PIPELINE_BYTES: u64 = 4 << 20;
const BLOCK_BYTES: u64 = 64 << 10;
/// Stages are timed alone on calls of at most this size.
const SEGMENT_BYTES: u64 = 1 << 20;
/// Below this size latency hides the steady time, so nothing larger is predicted from it.
const STEADY_BYTES: u64 = 256 << 10;
/// How many times slower than the best a choice may be and still be timed: by the cost model's estimates, by the sum
/// of its stages, and by its own time at a neighbouring probe.
const MODEL_DOUBT: f64 = 4.0;
const STAGE_DOUBT: f64 = 2.0;
const PROBE_DOUBT: f64 = 1.25;
/// How many of the choices that beat the cost model's get the chance to do so again.
const CHALLENGERS: usize = 2;
/// About how many samples a probe takes.
const SAMPLES_A_PROBE: f64 = 25.0;

/// What the search found for one collective.
pub struct Tuned {
    /// One for each size; fewer if time ran out.
    pub choices: Vec<Choice>,
    /// The largest size that was timed, if any was.
    pub timed_to: Option<u64>,
    /// The most times faster than the cost model's choice that a probe's winner was.
    pub gain: f64,
    /// How each schedule file did at each size that was timed.
    pub races: Vec<Race>,
}

/// A schedule file beside the fastest of the built-in choices, both with the engine's own segments.
pub struct Race {
    /// The size of the larger buffer.
    pub bytes: u64,
    /// The file, and its nanoseconds.
    pub file: (Strategy, f64),
    /// The built-in choice, and its nanoseconds.
    pub rival: (Strategy, f64),
}

/// The search on one group of ranks. Collectives share the timings of their stages.
pub struct Search<'a> {
    candidates: Candidates<'a>,
    /// The best algorithm for a stage, and its nanoseconds.
    alone: Vec<(Event, Algorithm, f64)>,
}

/// The choices that were timed at one size, in order of preference. The cost model's is the first.
struct Probe {
    query: Query,
    choices: Vec<Choice>,
    times: Vec<f64>,
}

impl Probe {
    fn best(&self) -> &Choice {
        &self.choices[winner(&self.times)]
    }

    fn lead(&self) -> f64 {
        least(self.times.iter().copied())
    }

    fn time(&self, choice: &Choice) -> Option<f64> {
        self.choices.iter().position(|known| known == choice).map(|at| self.times[at])
    }

    /// The choices that are within `PROBE_DOUBT` of the lead with the engine's own segments, the fastest first.
    fn contenders(&self) -> Vec<Choice> {
        let mut near: Vec<_> = self.choices.iter().zip(&self.times).collect();
        near.retain(|(choice, time)| choice.segment.is_none() && **time <= self.lead() * PROBE_DOUBT);
        near.sort_by(|a, b| a.1.total_cmp(b.1));
        near.into_iter().map(|(choice, _)| choice.clone()).collect()
    }

    fn races(&self, files: &[Choice]) -> Vec<Race> {
        let timed = || self.choices.iter().zip(&self.times).filter(|(choice, _)| choice.segment.is_none());
        let entry = |(choice, time): (&Choice, &f64)| (choice.strategy.clone(), *time);
        let built_in = timed().filter(|(choice, _)| !files.contains(choice));
        let rival = built_in.min_by(|a, b| a.1.total_cmp(b.1)).expect("the cost model's choice is built in");
        let race = |file| Race { bytes: self.query.bytes, file: entry(file), rival: entry(rival) };
        timed().filter(|(choice, _)| files.contains(choice)).map(race).collect()
    }

    /// Has the choices that beat the first do so again, and counts their worse result. One of many may win by luck, or
    /// by how the ranks happened to lie on the CPUs.
    fn confirm(&mut self, watch: &mut impl Stopwatch) -> Result<()> {
        let standard = self.times[0];
        let mut ahead: Vec<_> = (0..self.times.len()).filter(|&at| self.times[at] * MARGIN < standard).collect();
        ahead.sort_by(|&a, &b| self.times[a].total_cmp(&self.times[b]));
        ahead.drain(CHALLENGERS.min(ahead.len())..).for_each(|at| self.times[at] = standard);
        if !ahead.is_empty() {
            let entries: Vec<_> = [&0].into_iter().chain(&ahead).map(|&at| self.choices[at].clone()).collect();
            let times = time_in_turns(watch, Event { teams: EVERYBODY, query: self.query }, &entries, Effort::RACE)?;
            for (at, time) in ahead.into_iter().zip(&times[1..]) {
                self.times[at] = self.times[at].max(time / times[0] * standard);
            }
        }
        Ok(())
    }

    /// Times those of the choices that are new. The best so far runs with them, and puts their times on its scale.
    fn add(&mut self, watch: &mut impl Stopwatch, choices: impl IntoIterator<Item = Choice>) -> Result<()> {
        let known = (!self.choices.is_empty()).then(|| winner(&self.times));
        let mut entries = Vec::from_iter(known.map(|at| self.choices[at].clone()));
        let first_new = entries.len();
        for choice in choices {
            if !entries.contains(&choice) && !self.choices.contains(&choice) {
                entries.push(choice);
            }
        }
        if entries.len() > first_new {
            let times = time_in_turns(watch, Event { teams: EVERYBODY, query: self.query }, &entries, Effort::RACE)?;
            let scale = known.map_or(1.0, |at| self.times[at] / times[0]);
            self.choices.extend(entries.drain(first_new..));
            self.times.extend(times[first_new..].iter().map(|time| time * scale));
        }
        Ok(())
    }
}

impl<'a> Search<'a> {
    pub fn new(candidates: Candidates<'a>) -> Self {
        Self { candidates, alone: Vec::new() }
    }

    /// `sizes` ascend. No probe is begun that would end after `deadline`, in the stopwatch's seconds.
    pub fn tune(
        &mut self,
        watch: &mut impl Stopwatch,
        collective: Collective,
        sizes: &[u64],
        deadline: f64,
    ) -> Result<Tuned> {
        let ladder = self.ladder(sizes);
        let mut probes = Vec::<Probe>::new();
        for &bytes in &ladder {
            let query = self.candidates.query(collective, bytes);
            if watch.seconds() + SAMPLES_A_PROBE * self.expected(&probes, &query).max(SAMPLE_NS) / 1e9 > deadline {
                break;
            }
            probes.push(self.probe(watch, query, probes.last())?);
        }
        let races = probes.iter().flat_map(|probe| probe.races(&self.candidates.files(&probe.query))).collect();
        probes.iter_mut().try_for_each(|probe| probe.confirm(watch))?;
        let gain = probes.iter().map(|probe| probe.times[0] / probe.times[winner(&probe.times)]).fold(1.0, f64::max);
        let timed_to = probes.last().map(|last| last.query.bytes);
        let is_steady = probes.len() == ladder.len() || timed_to >= Some(STEADY_BYTES);
        let is_known = |&&size: &&u64| is_steady || Some(size) <= timed_to;
        let winners: Vec<_> = probes.iter().map(|probe| probe.best().clone()).collect();
        let mut choices = Vec::new();
        for &size in sizes.iter().take_while(is_known) {
            let default = self.candidates.default(&self.candidates.query(collective, size));
            choices.push(predict(watch, &mut probes, &winners, size, &default)?);
        }
        Ok(Tuned { choices, timed_to, gain, races })
    }

    /// The nanoseconds of a call that is larger than all `probes`: on the line through the last two, or as the cost
    /// model scales the last if that is more, but at most in proportion to the size.
    fn expected(&self, probes: &[Probe], query: &Query) -> f64 {
        let [earlier @ .., last] = probes else { return 0.0 };
        let time = last.lead();
        let bytes = last.query.bytes as f64;
        let slope = earlier.last().map_or(0.0, |it| (time - it.lead()) / (bytes - it.query.bytes as f64));
        let modelled = time * self.candidates.cost(last.best(), query) / self.candidates.cost(last.best(), &last.query);
        (time + slope * (query.bytes as f64 - bytes)).max(modelled).min(time * query.bytes as f64 / bytes)
    }

    /// The sizes to time, which ascend.
    fn ladder(&self, sizes: &[u64]) -> Vec<u64> {
        let pipeline = PIPELINE_BYTES.max(BLOCK_BYTES * u64::from(self.candidates.selection.placement.ranks()));
        let top = sizes[sizes.len() - 1].min(pipeline);
        // Where only sizes past the pipeline are wanted, it still takes two probes to predict them.
        let bottom = if sizes[sizes.len() - 1] > top { sizes[0].min(top / STRIDE) } else { sizes[0] };
        let smaller = |&bytes: &u64| Some(bytes / STRIDE).filter(|&next| next > 0 && next * STRIDE.isqrt() >= bottom);
        let mut ladder: Vec<_> = std::iter::successors(Some(top), smaller).collect();
        ladder.reverse();
        ladder
    }

    fn probe(&mut self, watch: &mut impl Stopwatch, query: Query, last: Option<&Probe>) -> Result<Probe> {
        let candidates = self.candidates;
        let default = self.candidates.default(&query);
        let segment = match last {
            Some(last) if query.bytes > SEGMENT_BYTES => last.query,
            _ => Query { bytes: query.bytes.min(SEGMENT_BYTES), ..query },
        };
        let mut staged = Vec::new();
        for hierarchy in candidates.hierarchies(&query) {
            staged.push(self.assemble(watch, hierarchy, &segment)?);
        }
        let quickest = least(staged.iter().map(|(_, time)| *time));
        staged.retain(|(_, time)| *time <= quickest * STAGE_DOUBT);

        let limit = candidates.cost(&default, &query) * MODEL_DOUBT;
        let flat = candidates.flat(&query).into_iter().filter(|choice| candidates.cost(choice, &query) <= limit);
        // A pipeline is dear, so it is run only for what was close on a segment, or should gain as the size grows.
        let has_hope = |choice: &Choice| {
            let Some((last, time)) =
                last.filter(|_| query.bytes > SEGMENT_BYTES).and_then(|it| Some((it, it.time(choice)?)))
            else {
                return true;
            };
            let growth = |choice| candidates.cost(choice, &query) / candidates.cost(choice, &last.query);
            time * (growth(choice) / growth(last.best())).min(1.0) <= last.lead() * PROBE_DOUBT
        };
        let rivals = staged.into_iter().map(|(it, _)| plain(Strategy::Layered(it))).chain(flat).filter(has_hope);

        let mut probe = Probe { query, choices: Vec::new(), times: Vec::new() };
        let favourites = [default].into_iter().chain(last.map(|last| last.best().clone()));
        probe.add(watch, favourites.chain(rivals).chain(candidates.files(&query)))?;
        let cuts = candidates.cuts(watch, &query, &probe.best().strategy)?;
        probe.add(watch, cuts)?;
        Ok(probe)
    }

    /// Gives each stage the algorithm that is fastest alone, and adds up their times.
    fn assemble(&mut self, watch: &mut impl Stopwatch, whole: Hierarchy, query: &Query) -> Result<(Hierarchy, f64)> {
        let mut best = whole.clone();
        let mut sum = 0.0;
        let placement = &self.candidates.selection.placement;
        for (at, (stage, modelled)) in whole.stages().iter().enumerate() {
            let event = Event { teams: watch.teams(&whole, stage)?, query: stage.query(query) };
            let (algorithm, time) = match self.alone.iter().find(|(known, ..)| *known == event) {
                Some((_, algorithm, time)) => (algorithm.clone(), *time),
                None => {
                    let cost = |algorithm: &Algorithm| placement.stage_cost(&whole, stage, algorithm, query);
                    let able = [modelled.clone()].into_iter().chain(stage.algorithms().cloned());
                    let algorithms = distinct(able.filter(|it| cost(it) <= cost(modelled) * MODEL_DOUBT), &event.query);
                    let choices: Vec<_> = algorithms.iter().map(|it| plain(Strategy::Flat(it.clone()))).collect();
                    let times = time_in_turns(watch, event, &choices, Effort::RACE)?;
                    let first = winner(&times);
                    self.alone.push((event, algorithms[first].clone(), times[first]));
                    (algorithms[first].clone(), times[first])
                }
            };
            best = best.with(at, algorithm);
            sum += time;
        }
        Ok((best, sum))
    }
}

/// The choice that is fastest at `size` on the lines through the two nearest probes. Only the probes' confirmed
/// `winners` compete, and past the last probe whatever came close there. Between probes a tie goes to `default`.
fn predict(
    watch: &mut impl Stopwatch,
    probes: &mut [Probe],
    winners: &[Choice],
    size: u64,
    default: &Choice,
) -> Result<Choice> {
    let above = probes.partition_point(|probe| probe.query.bytes < size).min(probes.len() - 1);
    let [.., low, high] = &mut probes[..=above] else { return Ok(winners[0].clone()) };
    let from = low.query.bytes as f64;
    let to = high.query.bytes as f64;
    let mut choices = vec![winners[above].clone()];
    if size < high.query.bytes {
        choices.push(winners[above - 1].clone());
        choices.sort_by_key(|choice| choice != default);
    } else if size > high.query.bytes {
        choices.extend(high.contenders());
    }
    if choices.iter().all(|choice| *choice == choices[0]) {
        return Ok(choices.swap_remove(0));
    }
    low.add(watch, choices.clone())?;
    high.add(watch, choices.clone())?;
    let line = |choice: &Choice| {
        let [start, end] = [&*low, &*high].map(|probe| probe.time(choice).unwrap_or(f64::INFINITY));
        // Noise must not make a larger call seem free.
        let start = if size as f64 > to { start.min(end / 2.0) } else { start };
        start + (end - start) * (size as f64 - from) / (to - from)
    };
    let times: Vec<_> = choices.iter().map(line).collect();
    Ok(choices.swap_remove(winner(&times)))
}
