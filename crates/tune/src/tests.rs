//! The search against a made-up machine, whose true times are known.

use std::sync::Arc;
use tutti_plan::CostModel;

use tutti_plan::Choice;
use tutti_plan::{Algorithm, Collective, Hierarchy, Placement, Query, Stage, Strategy, Task, file};
use tutti_runtime::{Selection, Settings, Tuning};
use tutti_settings::Links;

use crate::Result;
use crate::candidates::Candidates;
use crate::comparison::Comparison;
use crate::search::Search;
use crate::stopwatch::{EVERYBODY, Event, Stopwatch};
use crate::{digest, grid};

/// The cost model's machine, but every algorithm is slower by a factor of its own, stages overlap in part, one
/// segment size is better than the others, and readings scatter.
struct Pretence<'a> {
    placement: &'a Placement,
    seed: u64,
    stages: Vec<(Hierarchy, Stage)>,
    readings: u64,
    seconds: f64,
    largest: u64,
    /// Nanoseconds that every call takes besides.
    delay: f64,
}

impl<'a> Pretence<'a> {
    fn new(selection: &'a Selection, seed: u64) -> Self {
        Self {
            placement: &selection.placement,
            seed,
            stages: Vec::new(),
            readings: 0,
            seconds: 0.0,
            largest: 0,
            delay: 0.0,
        }
    }

    fn random(&self, name: impl std::hash::Hash) -> f64 {
        (digest((self.seed, name)) % 1000) as f64 / 1000.0
    }

    fn truth(&self, Event { teams, query }: Event, choice: &Choice) -> f64 {
        let quirk = |name: &str, level: usize| 1.0 + self.random((name, level));
        let stage = |stage: &Stage, algorithm: &Algorithm, query: Query| {
            let machine = match stage.level {
                0 => tutti_plan::Machine::network(1, 1, 1),
                _ => tutti_plan::Machine::shared_memory(1, 1),
            };
            algorithm.cost(&query, &machine) * quirk(algorithm.name(), stage.level)
        };
        let time = match &choice.strategy {
            Strategy::Flat(algorithm) if teams != EVERYBODY => stage(&self.stages[teams - 1].1, algorithm, query),
            // Schedule files are far quicker than the cost model thinks for short calls, and slow for the others.
            Strategy::Flat(it) if it.proved().is_some() => {
                self.placement.cost(&choice.strategy, &query) * if query.bytes <= 4096 { 0.01 } else { 10.0 }
            }
            Strategy::Flat(it) => self.placement.cost(&choice.strategy, &query) * quirk(it.name(), 0),
            Strategy::Layered(hierarchy) => {
                let times = hierarchy.stages().iter().map(|(it, algorithm)| stage(it, algorithm, it.query(&query)));
                f64::midpoint(times.clone().sum(), times.fold(0.0, f64::max))
            }
        };
        self.delay + time * if choice.segment == Some(256 << 10) && query.bytes > 256 << 10 { 0.8 } else { 1.0 }
    }
}

impl Stopwatch for Pretence<'_> {
    fn teams(&mut self, hierarchy: &Hierarchy, stage: &Stage) -> Result<usize> {
        let is_same = |(known, at): &(Hierarchy, Stage)| (known.shape(), at.level) == (hierarchy.shape(), stage.level);
        if !self.stages.iter().any(is_same) {
            self.stages.push((hierarchy.clone(), *stage));
        }
        Ok(1 + self.stages.iter().position(is_same).unwrap())
    }

    fn segments(&mut self, query: &Query, choice: &Choice) -> Result<usize> {
        Ok((query.bytes as usize).div_ceil(choice.segment.unwrap_or(1 << 20)))
    }

    fn prepare(&mut self, event: Event, choice: &Choice) -> Result<f64> {
        self.time(event, choice, 1, 1)
    }

    fn time(&mut self, event: Event, choice: &Choice, warming: u32, calls: u32) -> Result<f64> {
        self.readings += 1;
        self.largest = self.largest.max(event.query.bytes);
        let noise = if self.readings.is_multiple_of(37) { 3.0 } else { 1.0 + self.random(self.readings) / 25.0 };
        let time = self.truth(event, choice) * noise;
        self.seconds += time * f64::from(warming + calls) / 1e9;
        Ok(time)
    }

    fn seconds(&self) -> f64 {
        self.seconds
    }
}

fn selection(hosts: u32, each: u32) -> Selection {
    let labels: Vec<_> = (0..hosts * each).map(|rank| rank / each).collect();
    Selection::new(
        Placement::new(&[&labels], each, 1).unwrap(),
        Links::of("tcp"),
        Arc::new(Settings::default()),
        Tuning::default(),
    )
}

fn sizes() -> Vec<u64> {
    (6..=26).map(|bits| 1 << bits).collect()
}

#[test]
fn the_search_comes_close_to_the_best_in_a_fraction_of_the_time_and_never_runs_a_large_call() {
    let mut defaults = Vec::new();
    for (seed, hosts, each, collective) in [
        (1, 1, 8, Collective::Allreduce),
        (2, 1, 12, Collective::Broadcast),
        (3, 6, 1, Collective::Allreduce),
        (4, 5, 6, Collective::Allreduce),
        (5, 5, 6, Collective::Allgather),
        (6, 8, 5, Collective::ReduceScatter),
    ] {
        let selection = selection(hosts, each);
        let candidates = Candidates { selection: &selection, is_reproducible: false, files: &[] };
        let mut watch = Pretence::new(&selection, seed);
        let sizes = candidates.sizes(collective, &sizes());
        let tuned = Search::new(candidates).tune(&mut watch, collective, &sizes, f64::INFINITY).unwrap();
        assert_eq!((tuned.choices.len(), tuned.timed_to, watch.largest), (sizes.len(), Some(4 << 20), 4 << 20));
        assert_eq!(tuned.choices.last().unwrap().segment, Some(256 << 10));

        let seconds = watch.seconds;
        let comparison = Comparison::run(&mut watch, candidates, collective, &sizes, &tuned.choices).unwrap();
        let mean = |at: usize| {
            let ratio = |row: &super::comparison::Row| {
                let event = Event { teams: EVERYBODY, query: candidates.query(collective, row.bytes) };
                (watch.truth(event, &row.entries[at].0) / watch.truth(event, &row.entries[2].0)).ln()
            };
            (comparison.rows.iter().map(ratio).sum::<f64>() / sizes.len() as f64).exp()
        };
        let found = format!("{collective} on {hosts} x {each}: {} in {seconds} of {} s", mean(1), comparison.seconds);
        assert!(mean(1) < 1.05 && seconds < comparison.seconds / 10.0, "{found}");
        defaults.push(mean(0));
    }
    assert!(defaults.iter().filter(|&&mean| mean > 1.15).count() >= 3, "the machine is too easy: {defaults:?}");
}

#[test]
fn with_little_time_the_larger_sizes_are_left_untuned() {
    let selection = selection(1, 8);
    let candidates = Candidates { selection: &selection, is_reproducible: false, files: &[] };
    let tune = |deadline| {
        let mut watch = Pretence::new(&selection, 1);
        let tuned = Search::new(candidates).tune(&mut watch, Collective::Allreduce, &sizes(), deadline).unwrap();
        assert!(watch.seconds <= deadline * 1.25, "{} of {deadline} s", watch.seconds);
        tuned
    };
    assert!(tune(0.001).choices.is_empty());
    let some = tune(0.06);
    assert_eq!(some.timed_to, Some(sizes()[some.choices.len() - 1]));
    assert!(some.timed_to < Some(256 << 10));
}

#[test]
fn a_long_latency_is_not_taken_for_a_narrow_link() {
    let selection = selection(1, 8);
    let candidates = Candidates { selection: &selection, is_reproducible: false, files: &[] };
    let mut watch = Pretence { delay: 4e6, ..Pretence::new(&selection, 1) };
    // Eight times the latency, for the samples of one probe, would be 0.8 s.
    let tuned = Search::new(candidates).tune(&mut watch, Collective::Allreduce, &sizes(), 0.8).unwrap();
    assert!(tuned.timed_to >= Some(8 << 10) && watch.seconds < 1.0, "{:?} in {} s", tuned.timed_to, watch.seconds);
}

#[test]
fn the_reproducible_mode_is_tuned_among_its_own_algorithms() {
    let selection = selection(3, 4);
    let candidates = Candidates { selection: &selection, is_reproducible: true, files: &[] };
    let mut watch = Pretence::new(&selection, 1);
    let tuned = Search::new(candidates).tune(&mut watch, Collective::Allreduce, &sizes(), f64::INFINITY).unwrap();
    assert_eq!(tuned.choices.len(), sizes().len());
    assert!(tuned.choices.iter().all(|choice| choice.strategy.keeps_rank_order(Collective::Allreduce)));
}

#[test]
fn a_job_is_cut_into_groups_of_each_shape() {
    let shown = |labels: &[u32], hosts: &[u32], ranks: &[u32]| {
        let word = |point: &grid::Point| {
            let groups: String = point.groups.iter().map(|it| it.map_or("-".into(), |it| it.to_string())).collect();
            format!("{}x{}:{groups}", point.hosts, point.ranks_per_host)
        };
        grid::points(labels, hosts, ranks).map(|points| points.iter().map(word).collect::<Vec<_>>().join(" "))
    };
    assert_eq!(shown(&[7; 5], &[], &[]).unwrap(), "1x2:0022- 1x4:0000- 1x5:00000");
    assert_eq!(shown(&[4, 9, 4, 9], &[], &[]).unwrap(), "1x2:0101 2x1:0022 2x2:0000");
    assert_eq!(shown(&[0, 0, 1, 1, 1, 2], &[], &[]).unwrap(), "1x2:0022-- 3x1:0-0--0 3x3:000000");
    assert_eq!(shown(&[0, 0, 1, 1, 2, 2], &[2, 1, 2], &[1, 2]).unwrap(), "1x2:002244 2x1:0101-- 2x2:0000--");
    for (labels, hosts, ranks, cause) in [
        (&[0, 0][..], &[2][..], &[][..], "hosts with that many ranks number 1"),
        (&[0, 1, 1, 2, 2], &[2], &[2], "its host has only 1"),
        (&[0, 0], &[], &[1], "nothing to tune"),
    ] {
        assert!(shown(labels, hosts, ranks).unwrap_err().contains(cause), "{cause}");
    }
}

#[test]
fn a_schedule_file_is_always_timed_and_is_chosen_where_it_wins() {
    let collective = Collective::Allreduce;
    let ring = Algorithm::named("ring").unwrap();
    let files = [16, 5].map(|ranks| {
        let text = file::write(&Task { collective, ranks, rank: 0, root: 0 }, |task| ring.schedule(task)).unwrap();
        Algorithm::from_proved("file:ring.txt", file::read(&text).unwrap())
    });
    let selection = selection(1, 16);
    let candidates = Candidates { selection: &selection, is_reproducible: false, files: &files };
    let mut watch = Pretence::new(&selection, 1);
    let tuned = Search::new(candidates).tune(&mut watch, collective, &sizes(), f64::INFINITY).unwrap();
    let is_file = |choice: &Choice| choice.strategy == Strategy::Flat(files[0].clone());
    assert!(is_file(&tuned.choices[0]) && !is_file(tuned.choices.last().unwrap()));
    let outcomes = Vec::from_iter(tuned.races.iter().map(|race| (race.bytes, race.file.1 < race.rival.1)));
    assert_eq!(outcomes, [128, 1 << 10, 8 << 10, 64 << 10, 512 << 10, 4 << 20].map(|bytes| (bytes, bytes <= 4096)));
}
