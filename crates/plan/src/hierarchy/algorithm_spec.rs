//! A strategy apart from any layout, as a tuning table holds it.

use std::fmt;

use super::{Hierarchy, Shape, Stage, Strategy};
use crate::Collective::{self, Alltoall, ExclusiveScan, Scan};
use crate::{Algorithm, Layout};

/// The deepest hierarchy that a spec can name: hosts, NUMA nodes, L3 groups and ranks.
const MOST_TIERS: usize = 4;

/// A flat algorithm, or a shape with an algorithm for every stage that the shape can have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AlgorithmSpec(Kind);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Kind {
    Flat(Algorithm),
    Layered { shape: Shape, tiers: usize, places: Vec<Place> },
}

/// Where a stage can be. Even hosts leave some places empty, such as the gather before an allgather in columns.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Place {
    tier: usize,
    collective: Collective,
    /// Without one, the cost model picks.
    algorithm: Option<Algorithm>,
}

fn places(collective: Collective, shape: Shape, tiers: usize) -> Vec<Place> {
    let place = |tier, collective| Place { tier, collective, algorithm: None };
    if collective == Alltoall {
        return [1, 1, 0, 1].map(|tier| place(tier, Alltoall)).into();
    }
    let [up, down] = shape.inner(collective);
    let rising = (1..tiers).rev().filter_map(|tier| Some(place(tier, up?)));
    let falling = (1..tiers).filter_map(|tier| Some(place(tier, down?)));
    rising.chain([place(0, collective.uniform())]).chain(falling).collect()
}

impl Place {
    fn holds(&self, stage: &Stage) -> bool {
        let is_same =
            self.collective == stage.collective || (self.collective, stage.collective) == (Scan, ExclusiveScan);
        self.tier == stage.tier && is_same
    }
}

fn refusal(algorithm: &Algorithm, job: impl fmt::Display, is_able: impl Fn(&Algorithm) -> bool) -> String {
    let able: Vec<_> = crate::ALGORITHMS.iter().filter(|it| is_able(it)).map(Algorithm::name).collect();
    format!("{algorithm} cannot run {job}; these can: {}", able.join(", "))
}

impl AlgorithmSpec {
    /// # Errors
    ///
    /// If the algorithm cannot run the collective.
    pub fn flat(collective: Collective, algorithm: Algorithm) -> Result<Self, String> {
        let is_able = |algorithm: &Algorithm| algorithm.supports(collective);
        if !is_able(&algorithm) {
            return Err(refusal(&algorithm, collective, is_able));
        }
        Ok(Self(Kind::Flat(algorithm)))
    }

    /// Takes the stages' algorithms in order. Their number tells how deep the hierarchy is.
    ///
    /// # Errors
    ///
    /// If the collective has no such shape or stages, or an algorithm cannot run its stage.
    pub fn layered(collective: Collective, shape: Shape, algorithms: &[Option<Algorithm>]) -> Result<Self, String> {
        if !Shape::of(collective).contains(&shape) {
            return Err(format!("{collective} cannot run in the shape {shape}"));
        }
        let mut depths = (2..=MOST_TIERS).map(|tiers| (tiers, places(collective, shape, tiers)));
        let Some((tiers, mut places)) = depths.find(|(_, places)| places.len() == algorithms.len()) else {
            let kinds: Vec<_> = places(collective, shape, 2).iter().map(|place| place.collective.name()).collect();
            let given = algorithms.len();
            let kinds = kinds.join(", ");
            return Err(format!(
                "{collective} in {shape} needs an algorithm or `auto` for each of {kinds}, not {given} in all"
            ));
        };
        for (place, algorithm) in places.iter_mut().zip(algorithms) {
            let is_able = |algorithm: &Algorithm| algorithm.runs_stage(place.collective);
            if let Some(unable) = algorithm.as_ref().filter(|it| !is_able(it)) {
                return Err(refusal(unable, format_args!("the {} stage", place.collective), is_able));
            }
            place.algorithm.clone_from(algorithm);
        }
        Ok(Self(Kind::Layered { shape, tiers, places }))
    }

    /// Its algorithm, if that is flat and not built in.
    pub fn given(&self) -> Option<&Algorithm> {
        if let Kind::Flat(algorithm) = &self.0 { Some(algorithm).filter(|it| !it.is_built_in()) } else { None }
    }

    /// How many levels of a layout it runs over; one if it is flat.
    pub(crate) fn depth(&self) -> usize {
        if let Kind::Layered { tiers, .. } = self.0 { tiers } else { 1 }
    }

    /// The strategy over a layout of its depth. `fill` picks for the stages that it leaves open.
    pub(crate) fn follow(
        &self,
        collective: Collective,
        layout: Option<&Layout>,
        fill: impl Fn(&Stage, Shape) -> Algorithm,
    ) -> Option<Strategy> {
        let (shape, mut places) = match &self.0 {
            Kind::Flat(algorithm) => return Some(Strategy::Flat(algorithm.clone())),
            Kind::Layered { shape, places, .. } => (*shape, places.iter()),
        };
        let pick = |stage: &Stage| {
            places
                .find(|place| place.holds(stage))
                .and_then(|place| place.algorithm.clone())
                .unwrap_or_else(|| fill(stage, shape))
        };
        Hierarchy::new(collective, layout?, shape, pick).map(Strategy::Layered)
    }
}

impl From<&Strategy> for AlgorithmSpec {
    fn from(strategy: &Strategy) -> Self {
        let hierarchy = match strategy {
            Strategy::Flat(algorithm) => return Self(Kind::Flat(algorithm.clone())),
            Strategy::Layered(hierarchy) => hierarchy,
        };
        let shape = hierarchy.shape;
        let tiers = hierarchy.depth();
        let mut places = places(hierarchy.collective, shape, tiers);
        let mut open = places.iter_mut();
        for (stage, algorithm) in &hierarchy.stages {
            open.find(|place| place.holds(stage)).expect("every stage has a place").algorithm = Some(algorithm.clone());
        }
        Self(Kind::Layered { shape, tiers, places })
    }
}

/// One word, such as `ring` or `columns(auto,ring,one_shot)`.
impl fmt::Display for AlgorithmSpec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Flat(algorithm) => fmt::Display::fmt(algorithm, out),
            Kind::Layered { shape, places, .. } => {
                let names: Vec<_> =
                    places.iter().map(|it| it.algorithm.as_ref().map_or("auto", Algorithm::name)).collect();
                out.pad(&format!("{shape}({})", names.join(",")))
            }
        }
    }
}
