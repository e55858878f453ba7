//! Runs the search for every collective at every point, and shares the time out among them.

use std::time::{Duration, Instant};

use tutti_plan::{Algorithm, Collective};
use tutti_runtime::Communicator;

use crate::Result;
use crate::candidates::Candidates;
use crate::comparison::Comparison;
use crate::finding::Finding;
use crate::grid::Point;
use crate::search::Search;
use crate::stopwatch::{Clock, Stopwatch, greatest};

/// How long the ranks that have no part in a point wait for the others. Those time out, and a rank that ends is
/// noticed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1 << 24);

/// What to tune. It must be the same on all ranks.
pub struct Scope {
    /// The shapes of communicator.
    pub points: Vec<Point>,
    /// None of them may have counts.
    pub collectives: Vec<Collective>,
    /// The algorithms of schedule files, which compete wherever they fit.
    pub files: Vec<Algorithm>,
    /// The bytes of the larger buffer at which a rule may start, ascending.
    pub sizes: Vec<u64>,
    /// About the most time to take.
    pub seconds: f64,
    /// Whether to add an exhaustive search, which does not count against that time.
    pub compare: bool,
}

/// What this rank finds, which on rank 0 is everything. All ranks of `world` must call it.
///
/// The time counts from `started`. `progress` is given the findings so far, whenever there is a new one.
pub fn measure(
    world: &Communicator,
    scope: &Scope,
    started: Instant,
    mut progress: impl FnMut(&[Finding]),
) -> Result<Vec<Finding>> {
    let Scope { points, collectives, files, .. } = scope;
    let weight = |point: &Point| f64::from((point.hosts * point.ranks_per_host).ilog2());
    let timeout = world.timeout();
    let mut limit = scope.seconds;
    let mut findings = Vec::new();
    for (at, point) in points.iter().enumerate() {
        if let Some((participants, group)) = point.communicators(world)? {
            let candidates =
                Candidates { selection: group.selection(), is_reproducible: world.settings().reproducible, files };
            let mut clock = Clock::new(&participants, &group, started)?;
            let mut search = Search::new(candidates);
            limit = f64::from_bits(greatest(&participants, [limit.to_bits()])?[0]);
            let later = points[at + 1..].iter().map(weight).sum::<f64>() * collectives.len() as f64;
            for (done, &collective) in collectives.iter().enumerate() {
                let begun = clock.seconds();
                let sizes = candidates.sizes(collective, &scope.sizes);
                let share = weight(point) / (later + weight(point) * (collectives.len() - done) as f64);
                let tuned = search.tune(&mut clock, collective, &sizes, begun + (limit - begun) * share)?;
                let seconds = clock.seconds() - begun;
                let mut comparison = None;
                if scope.compare {
                    comparison = Some(Comparison::run(&mut clock, candidates, collective, &sizes, &tuned.choices)?);
                    limit += clock.seconds() - begun - seconds;
                }
                findings.push(Finding { key: group.selection().key(collective), sizes, tuned, seconds, comparison });
                progress(&findings);
            }
        }
        world.set_timeout(timeout.max(IDLE_TIMEOUT))?;
        greatest(world, [0])?;
        world.set_timeout(timeout)?;
    }
    Ok(findings)
}
