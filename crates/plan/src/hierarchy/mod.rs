//! Collectives over a [`Layout`], put together from flat algorithms that run among a few ranks each.
//!
//! A collective is a list of [`Stage`]s: up through the inner levels, across the outermost, and down again. In a
//! stage, disjoint *teams* of ranks each run one flat algorithm on their part of the buffer. Every stage has lanes of
//! its own while there are enough, so the stages of successive segments overlap. A rank runs the stages of a segment in
//! the one order that all ranks use, which is why no mixture of algorithms can deadlock.

mod algorithm_spec;
mod alltoall;
mod choice;
mod composer;
mod nested;
mod scan;
mod stages;

use std::fmt;

pub use algorithm_spec::AlgorithmSpec;
pub use choice::{Cluster, Constraints};
pub use stages::{Shape, Stage};

use crate::{Algorithm, Collective, Layout, Rank, Schedule, Task};
use composer::Composer;

/// How one collective runs over one layout.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hierarchy {
    collective: Collective,
    shape: Shape,
    stages: Vec<(Stage, Algorithm)>,
}

/// A flat algorithm among all ranks, or a hierarchy of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// The algorithm runs among all ranks, wherever they are.
    Flat(Algorithm),
    /// The stages follow the layout.
    Layered(Hierarchy),
}

impl Hierarchy {
    /// Has `pick` choose an algorithm for each stage; the first that [can run it](Stage::algorithms) replaces one that
    /// cannot. Returns nothing if the collective has no such shape, or the layout leaves it a single level.
    pub fn new(
        collective: Collective,
        layout: &Layout,
        shape: Shape,
        mut pick: impl FnMut(&Stage) -> Algorithm,
    ) -> Option<Self> {
        let tree = layout.tree(collective);
        if tree.tiers.len() < 2 || !Shape::of(collective).contains(&shape) {
            return None;
        }
        let assign = |stage: Stage| {
            let wanted = pick(&stage);
            let algorithm = stage.algorithms().find(|&able| *able == wanted).or(stage.algorithms().next())?;
            Some((stage, algorithm.clone()))
        };
        let stages = stages::list(collective, tree, shape).into_iter().map(assign).collect::<Option<_>>()?;
        Some(Self { collective, shape, stages })
    }

    /// The stages in the order that a segment passes them, each with its algorithm.
    pub fn stages(&self) -> &[(Stage, Algorithm)] {
        &self.stages
    }

    /// The same with `algorithm` at the stage of that index, if it can run it.
    #[must_use]
    pub fn with(mut self, index: usize, algorithm: Algorithm) -> Self {
        if let Some((_, used)) = self.stages.get_mut(index).filter(|(stage, _)| algorithm.runs_stage(stage.collective))
        {
            *used = algorithm;
        }
        self
    }

    /// Which ranks of a group communicate with the other groups.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub(crate) fn collective(&self) -> Collective {
        self.collective
    }

    /// How many levels of its layout have stages.
    pub fn depth(&self) -> usize {
        self.stages.iter().map(|(stage, _)| stage.tier + 1).fold(2, usize::max)
    }

    /// The lowest rank of the team in which `rank` runs `stage`. The teams of an alltoall or a scan are like these in
    /// size and links, but have other members.
    pub(crate) fn team(&self, stage: &Stage, rank: Rank, layout: &Layout) -> Option<Rank> {
        let tree = layout.tree(self.collective);
        let path = tree.path(rank);
        let columns = if self.shape == Shape::Columns { &tree.columns } else { &tree.plain };
        let mut first = tree.tiers[stage.tier].children(path[stage.tier].group).start;
        for (below, position) in path.iter().enumerate().skip(stage.tier + 1) {
            if position.child >= columns.fans[below] {
                return None;
            }
            first = tree.tiers[below].children(first).start + position.child;
        }
        Some(tree.rank_at(first))
    }

    /// One rank's schedule.
    ///
    /// # Panics
    ///
    /// If the collective or the layout is not the one that this was made for, or the rank or root is out of range.
    pub fn schedule(&self, task: &Task, layout: &Layout) -> Schedule {
        assert!(task.collective == self.collective && task.ranks == layout.ranks(), "{task:?} does not fit {self}");
        assert!(task.rank < task.ranks && task.root < task.ranks, "rank or root out of range in {task:?}");
        let tree = layout.tree(self.collective);
        let composer = Composer::new(self);
        match self.collective {
            Collective::Alltoall => alltoall::schedule(composer, task, tree),
            Collective::Scan | Collective::ExclusiveScan => scan::schedule(composer, task, tree),
            _ => nested::schedule(composer, task, tree, self.shape),
        }
    }
}

impl Strategy {
    /// Whether it is flat, and its algorithm [folds in rank order](Algorithm::keeps_rank_order).
    pub fn keeps_rank_order(&self, collective: Collective) -> bool {
        matches!(self, Self::Flat(algorithm) if algorithm.keeps_rank_order(collective))
    }

    /// One rank's schedule. Only a hierarchy needs the layout.
    ///
    /// # Panics
    ///
    /// As [`Algorithm::schedule`] and [`Hierarchy::schedule`] do, or if a hierarchy is given no layout.
    pub fn schedule(&self, task: &Task, layout: Option<&Layout>) -> Schedule {
        match self {
            Self::Flat(algorithm) => algorithm.schedule(task),
            Self::Layered(hierarchy) => hierarchy.schedule(task, layout.expect("a hierarchy comes from a layout")),
        }
    }
}

/// One word, such as `columns(one_shot,ring,one_shot)`. The alternate form also says what each stage does.
impl fmt::Display for Hierarchy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let long = out.alternate();
        let shape = self.shape;
        let name = |(stage, algorithm): &(Stage, Algorithm)| {
            if long { format!("{stage} by {algorithm}") } else { algorithm.to_string() }
        };
        let names: Vec<_> = self.stages.iter().map(name).collect();
        out.pad(&if long { format!("{shape} ({})", names.join(", ")) } else { format!("{shape}({})", names.join(",")) })
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flat(algorithm) => fmt::Display::fmt(algorithm, out),
            Self::Layered(hierarchy) => fmt::Display::fmt(hierarchy, out),
        }
    }
}
