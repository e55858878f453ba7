//! What there is to choose from.

use tutti_plan::Choice;
use tutti_plan::{ALGORITHMS, Algorithm, Collective, Constraints, Hierarchy, Query, Strategy, Task};
use tutti_plan::{CostModel, untuned};
use tutti_runtime::Selection;

use crate::Result;
use crate::stopwatch::Stopwatch;

/// The segment sizes that are tried beside the engine's own.
const SEGMENTS: [usize; 4] = [64 << 10, 256 << 10, 1 << 20, 4 << 20];
/// Only among so few ranks do different algorithms come to the same schedules.
const FEW_RANKS: u32 = 4;

/// The choices of one group of ranks.
#[derive(Clone, Copy)]
pub struct Candidates<'a> {
    pub selection: &'a Selection,
    /// Whether reductions must fold in rank order.
    pub is_reproducible: bool,
    pub files: &'a [Algorithm],
}

/// The strategy with the engine's own segments.
pub fn plain(strategy: Strategy) -> Choice {
    Choice { strategy, segment: None }
}

/// The algorithms without those whose schedules are an earlier one's.
pub fn distinct(algorithms: impl IntoIterator<Item = Algorithm>, query: &Query) -> Vec<Algorithm> {
    let &Query { collective, ranks, .. } = query;
    let mut kept: Vec<Algorithm> = Vec::new();
    for algorithm in algorithms {
        let tasks = (0..ranks).map(|rank| Task { collective, ranks, rank, root: 0 });
        let is_twin = |other: &Algorithm| {
            *other == algorithm
                || (ranks <= FEW_RANKS && tasks.clone().all(|it| other.schedule(&it) == algorithm.schedule(&it)))
        };
        if !kept.iter().any(is_twin) {
            kept.push(algorithm);
        }
    }
    kept
}

impl Candidates<'_> {
    fn unit(&self, collective: Collective) -> u64 {
        size_of::<f32>() as u64 * if collective.has_blocks() { self.selection.placement.ranks().into() } else { 1 }
    }

    /// The sizes of the grid that have an element for each block; the largest if none has.
    pub fn sizes(&self, collective: Collective, grid: &[u64]) -> Vec<u64> {
        if collective == Collective::Barrier {
            return vec![0];
        }
        grid[grid.partition_point(|&size| size < self.unit(collective)).min(grid.len() - 1)..].to_vec()
    }

    pub fn query(&self, collective: Collective, bytes: u64) -> Query {
        Query { collective, ranks: self.selection.placement.ranks(), bytes, widening: 1 }
    }

    fn is_ordered(&self, query: &Query) -> bool {
        self.is_reproducible && query.collective.reduces()
    }

    /// What runs without a table.
    pub fn default(&self, query: &Query) -> Choice {
        plain(untuned(&self.selection.placement, query, self.is_ordered(query)))
    }

    pub fn cost(&self, choice: &Choice, query: &Query) -> f64 {
        self.selection.placement.cost(&choice.strategy, query)
    }

    /// The built-in flat strategies. The default stands for its twins.
    pub fn flat(&self, query: &Query) -> Vec<Choice> {
        let first = if let Strategy::Flat(algorithm) = self.default(query).strategy { Some(algorithm) } else { None };
        let is_able = |it: &&Algorithm| {
            it.supports(query.collective) && (!self.is_ordered(query) || it.keeps_rank_order(query.collective))
        };
        let able = first.iter().chain(ALGORITHMS).filter(is_able).cloned();
        distinct(able, query).into_iter().map(|algorithm| plain(Strategy::Flat(algorithm))).collect()
    }

    /// The schedule files that can run the call.
    pub fn files(&self, query: &Query) -> Vec<Choice> {
        let task = Task { collective: query.collective, ranks: query.ranks, rank: 0, root: 0 };
        self.files.iter().filter(|file| file.covers(&task)).map(|file| plain(Strategy::Flat(file.clone()))).collect()
    }

    /// The cost model's hierarchy of each depth and shape.
    pub fn hierarchies(&self, query: &Query) -> Vec<Hierarchy> {
        self.selection
            .placement
            .hierarchies(query, &Constraints::default())
            .filter(|_| !self.is_ordered(query))
            .collect()
    }

    /// The strategy with each segment size that cuts the call in a way of its own, the engine's first.
    pub fn cuts(&self, watch: &mut impl Stopwatch, query: &Query, strategy: &Strategy) -> Result<Vec<Choice>> {
        let mut choices = vec![plain(strategy.clone())];
        if query.bytes > SEGMENTS[0] as u64 {
            let mut seen = vec![watch.segments(query, &choices[0])?];
            for bytes in SEGMENTS {
                let choice = Choice { strategy: strategy.clone(), segment: Some(bytes) };
                let segments = watch.segments(query, &choice)?;
                if !seen.contains(&segments) {
                    seen.push(segments);
                    choices.push(choice);
                }
            }
        }
        Ok(choices)
    }
}
