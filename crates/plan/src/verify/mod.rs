//! Proves that all ranks' schedules together compute a collective.
//!
//! Links are FIFOs without tags, so which send meets which receive does not depend on timing, and once races are
//! ruled out neither do the values. One run on symbolic chunks therefore stands for every interleaving.
//!
//! The same run covers both placements. Overlaps, races and trailing writes are judged as if input and output were
//! one memory, which only adds constraints. Values are tracked as if they were apart, and a read of the input that
//! would see something else in place is a flaw.
//!
//! A proof is of one instance, not of an algorithm, and says nothing about byte offsets or atomics. It takes
//! operations to be commutative, but not associative.

mod causality;
mod flaw;
mod graph;
mod memory;
mod progress;
mod rules;
mod switches;
mod terms;
mod values;

use std::fmt;

pub use flaw::{Flaw, FlawKind, Site};
pub use switches::wire_switches;

use crate::listing::counted;
use crate::{Algorithm, Collective, Rank, Schedule, Task, Unrolled};
use graph::Graph;
use terms::Losses;

/// Evidence that schedules are right, with some counts of one segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Proof {
    /// Messages from one rank to another, over all ranks; a fan-out counts once for each reader.
    pub transfers: u64,
    /// The longest chain of messages in which each is sent after the one before has arrived.
    pub hops: u32,
    /// The most roundings between any input and any result: one in a flat reduction, and none where data only moves.
    pub roundings: u32,
    /// The most quantisations to [int8](crate::WireFormat::Int8) between any input and any result.
    pub quantisations: u32,
    /// The most scratch buffers that any rank touches.
    pub scratch: u8,
    /// Whether every result is `((x0 + x1) + x2) + ...`, rounded only at the end.
    pub is_in_rank_order: bool,
}

impl fmt::Display for Proof {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "{}, longest chain {}, {}, {}",
            counted(self.transfers, "transfer"),
            counted(self.hops.into(), "hop"),
            counted(self.roundings.into(), "rounding"),
            counted(self.scratch.into(), "scratch buffer"),
        )?;
        if self.quantisations > 0 {
            write!(out, ", {}", counted(self.quantisations.into(), "quantisation"))?;
        }
        Ok(())
    }
}

/// All ranks' schedules for one collective and root, which the verifier has accepted and an engine can run.
#[derive(Clone, Debug)]
pub struct Proved {
    collective: Collective,
    root: Rank,
    schedules: Vec<Schedule>,
    proof: Proof,
}

impl Proved {
    /// [Verifies](verify_schedules) the schedules, given in rank order.
    ///
    /// # Errors
    ///
    /// The first flaw found. A switch is one, since no engine has such links.
    pub fn new(collective: Collective, root: Rank, schedules: Vec<Schedule>) -> Result<Self, Flaw> {
        if has_switches(&schedules) {
            return Err(FlawKind::Request.anywhere("no engine can run a schedule that uses a switch".into()));
        }
        let proof = verify_schedules(collective, root, &schedules)?;
        Ok(Self { collective, root, schedules, proof })
    }

    /// What they compute.
    pub fn collective(&self) -> Collective {
        self.collective
    }

    /// Whether they compute `collective`. Blocks may differ in length wherever all ranks know every length.
    pub fn computes(&self, collective: Collective) -> bool {
        let is_alike = collective.uniform() == self.collective.uniform();
        collective == self.collective || (is_alike && collective.uniform() != Collective::Alltoall)
    }

    /// Rank 0's task.
    pub fn task(&self) -> Task {
        Task { collective: self.collective, ranks: self.schedules.len() as u32, rank: 0, root: self.root }
    }

    /// The schedules in rank order.
    pub fn schedules(&self) -> &[Schedule] {
        &self.schedules
    }

    /// What the verifier counted.
    pub fn proof(&self) -> Proof {
        self.proof
    }

    /// The schedule for `task`, if it is one of those that were proved.
    pub fn schedule(&self, task: &Task) -> Option<&Schedule> {
        let is_same = self.computes(task.collective)
            && task.ranks as usize == self.schedules.len()
            && (task.root == self.root || !task.collective.has_root());
        self.schedules.get(task.rank as usize).filter(|_| is_same)
    }
}

/// Builds every rank's schedule and [verifies them](verify_schedules).
///
/// # Errors
///
/// The first flaw found, or [`FlawKind::Request`] if the algorithm cannot be asked this.
pub fn verify(algorithm: &Algorithm, collective: Collective, ranks: u32, root: Rank) -> Result<Proof, Flaw> {
    if !algorithm.supports(collective) {
        return Err(FlawKind::Request.anywhere(format!("{algorithm} cannot compute {collective}")));
    }
    check_root(ranks, root)?;
    let schedule = |rank| algorithm.schedule(&Task { collective, ranks, rank, root });
    verify_schedules(collective, root, &(0..ranks).map(schedule).collect::<Vec<_>>())
}

/// Verifies the schedules of all ranks, given in rank order; [`FlawKind`] lists what is checked.
///
/// Time and memory grow with the chunks of all ranks and with all the steps that they run, repeats included: with the
/// square of the ranks for most algorithms.
///
/// # Errors
///
/// The first flaw found.
pub fn verify_schedules(collective: Collective, root: Rank, schedules: &[Schedule]) -> Result<Proof, Flaw> {
    let job = Job { collective, root, ranks: schedules.len() as u32, schedules };
    check_root(job.ranks(), root)?;
    let mut scratch = 0;
    for task in job.tasks() {
        scratch = scratch.max(rules::check(&task, &schedules[task.rank as usize], &schedules[0])?);
    }
    if !has_switches(schedules) {
        return run(job, scratch);
    }
    let mut wired = schedules.to_vec();
    wire_switches(collective, &mut wired)?;
    let legend =
        |flaw: Flaw| Flaw { cause: format!("{} (ranks from {} on are switches)", flaw.cause, job.ranks), ..flaw };
    run(Job { schedules: &wired, ..job }, scratch).map_err(legend)
}

fn has_switches(schedules: &[Schedule]) -> bool {
    let mut steps = schedules.iter().flat_map(|it| &it.lanes).flatten().flat_map(|round| &round.steps);
    steps.any(|step| !switches::sides(step).is_empty())
}

fn run(job: Job, scratch: u8) -> Result<Proof, Flaw> {
    (0..).zip(job.schedules).try_for_each(|(rank, schedule)| memory::check_writers(rank, schedule))?;
    let unroll = |(rank, schedule): (Rank, &Schedule)| Unrolled::new(schedule.clone(), job.task(rank));
    let unrolled: Vec<_> = (0..).zip(job.schedules).map(unroll).collect();
    unrolled.iter().try_for_each(memory::check_lanes)?;
    let graph = Graph::build(job, &unrolled)?;
    let events = progress::order(&graph)?;
    let (Losses { roundings, quantisations }, is_in_rank_order) = values::check(&graph, &events)?;
    let hops = causality::trace(&graph, &events)?;
    Ok(Proof { transfers: graph.transfers, hops, roundings, quantisations, scratch, is_in_rank_order })
}

fn check_root(ranks: u32, root: Rank) -> Result<(), Flaw> {
    match ranks {
        0 => Err(FlawKind::Request.anywhere("there must be at least one rank".into())),
        _ if root >= ranks => Err(FlawKind::Request.anywhere(format!("root {root} is not in 0..{ranks}"))),
        _ => Ok(()),
    }
}

/// What is being verified.
#[derive(Clone, Copy)]
struct Job<'a> {
    collective: Collective,
    root: Rank,
    ranks: u32,
    /// Those of the ranks, and then of any switches.
    schedules: &'a [Schedule],
}

impl Job<'_> {
    fn ranks(self) -> u32 {
        self.ranks
    }

    fn chunks(self) -> u32 {
        self.schedules[0].chunks
    }

    fn parts(self) -> u32 {
        self.task(0).parts(self.chunks())
    }

    fn lanes(self) -> usize {
        self.schedules[0].lanes.len()
    }

    fn task(self, rank: Rank) -> Task {
        Task { collective: self.collective, ranks: self.ranks(), rank, root: self.root }
    }

    fn tasks(self) -> impl Iterator<Item = Task> {
        (0..self.ranks()).map(move |rank| self.task(rank))
    }
}
