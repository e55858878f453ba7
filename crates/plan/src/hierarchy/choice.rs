//! Picks the shape of a hierarchy and the algorithm of each stage.

use super::{Hierarchy, Shape, Stage, Strategy};
use crate::cost::{cheapest, cheapest_by};
use crate::{ALGORITHMS, Algorithm, Coding, Layout, Machine, Query};

/// Ranks on several hosts, which are the outermost groups of the layout.
#[derive(Debug, PartialEq)]
pub struct Cluster {
    /// Where the ranks are.
    pub layout: Layout,
    /// The CPUs that the ranks share on the host with the most ranks.
    pub cpus: u32,
    /// The network paths of a host.
    pub rails: u32,
}

/// What the user has decided about one collective.
#[derive(Clone, Copy, Debug, Default)]
pub struct Constraints<'a> {
    /// Whether to ignore the groups.
    pub flat: bool,
    /// For each level, an algorithm for every stage there that it can run. The last entry holds for deeper levels too.
    pub levels: &'a [Option<Algorithm>],
}

impl Constraints<'_> {
    fn at(&self, level: usize) -> Option<&Algorithm> {
        self.levels.get(level).or(self.levels.last())?.as_ref()
    }
}

impl Cluster {
    /// The strategy that should be fastest among those that meet the constraints.
    pub fn choose(&self, query: &Query, constraints: &Constraints) -> Strategy {
        let denied = |hierarchy: &Hierarchy| {
            let constrained =
                hierarchy.stages.iter().filter_map(|(stage, used)| Some((stage, constraints.at(stage.level)?, used)));
            let inner =
                constrained.filter(|(stage, ..)| stage.tier > 0).map(|(_, constraint, used)| constraint != used);
            (inner.clone().all(|denied| denied) && inner.clone().next().is_some(), inner.filter(|&it| it).count())
        };
        let candidates =
            self.hierarchies(query, constraints).map(|it| ((denied(&it), self.price(&it, query, Coding::PLAIN)), it));
        if let Some((_, best)) = candidates.reduce(|best, next| if next.0 < best.0 { next } else { best }) {
            return Strategy::Layered(best);
        }
        let constrained =
            constraints.at(self.flat_level(query)).filter(|algorithm| algorithm.supports(query.collective));
        let able = ALGORITHMS.iter().filter(|algorithm| algorithm.supports(query.collective));
        Strategy::Flat(
            constrained
                .unwrap_or_else(|| {
                    cheapest_by(able, query, |algorithm| self.price_flat(algorithm, query, Coding::PLAIN))
                })
                .clone(),
        )
    }

    /// The strategy that should be fastest among those that [suit int8](Strategy::suits_int8). The collective must be
    /// one that the format [serves](crate::WireFormat::serves).
    pub fn choose_for_int8(&self, query: &Query, coding: Coding) -> Strategy {
        let suited = || ALGORITHMS.iter().filter(|algorithm| algorithm.suits_int8(query.collective));
        let in_shape = |&shape: &Shape| {
            Hierarchy::new(query.collective, &self.layout, shape, |stage| {
                if stage.level > 0 {
                    return self.pick(stage, shape, query).clone();
                }
                let (query, machine) = self.load(stage, shape, query);
                cheapest(suited(), &query, &machine.compressing(coding)).clone()
            })
        };
        let priced =
            Shape::of(query.collective).iter().filter_map(in_shape).map(|it| (self.price(&it, query, coding), it));
        match priced.reduce(|best, next| if next.0 < best.0 { next } else { best }) {
            Some((_, best)) => Strategy::Layered(best),
            None => Strategy::Flat(cheapest_by(suited(), query, |it| self.price_flat(it, query, coding)).clone()),
        }
    }

    /// The best hierarchy of each shape that the collective can take here.
    pub fn hierarchies(&self, query: &Query, constraints: &Constraints) -> impl Iterator<Item = Hierarchy> {
        Shape::of(query.collective).iter().filter(|_| !constraints.flat).filter_map(move |&shape| {
            Hierarchy::new(query.collective, &self.layout, shape, |stage| {
                let constrained = stage.algorithms().find(|&able| Some(able) == constraints.at(stage.level));
                constrained.unwrap_or_else(|| self.pick(stage, shape, query)).clone()
            })
        })
    }

    /// The algorithm that should be fastest at one stage.
    pub(crate) fn pick(&self, stage: &Stage, shape: Shape, query: &Query) -> &'static Algorithm {
        let (query, machine) = self.load(stage, shape, query);
        cheapest(stage.algorithms(), &query, &machine)
    }

    /// The nanoseconds that a call should take.
    pub fn cost(&self, strategy: &Strategy, query: &Query) -> f64 {
        self.compressed_cost(strategy, query, Coding::PLAIN)
    }

    /// The same when what crosses hosts is coded.
    pub fn compressed_cost(&self, strategy: &Strategy, query: &Query, coding: Coding) -> f64 {
        match strategy {
            Strategy::Flat(algorithm) => self.price_flat(algorithm, query, coding),
            Strategy::Layered(hierarchy) => self.price(hierarchy, query, coding),
        }
    }

    /// One thread drives all stages of a rank, so their times add up even though they overlap.
    fn price(&self, hierarchy: &Hierarchy, query: &Query, coding: Coding) -> f64 {
        let price = |(stage, algorithm): &(Stage, Algorithm)| {
            let (query, machine) = self.load(stage, hierarchy.shape, query);
            algorithm.cost(&query, &if stage.level == 0 { machine.compressing(coding) } else { machine })
        };
        hierarchy.stages.iter().map(price).sum()
    }

    pub(crate) fn load(&self, stage: &Stage, shape: Shape, query: &Query) -> (Query, Machine) {
        let speakers = if shape == Shape::Columns { self.layout.tree(query.collective).columns.count() } else { 1 };
        (stage.query(query), self.machine(stage.level, speakers))
    }

    /// The outermost level that a flat schedule crosses.
    fn flat_level(&self, query: &Query) -> usize {
        self.layout.tree(query.collective).tiers.first().map_or(1, |tier| tier.level)
    }

    fn price_flat(&self, algorithm: &Algorithm, query: &Query, coding: Coding) -> f64 {
        let level = self.flat_level(query);
        if level > 0 {
            return algorithm.cost(query, &self.machine(level, self.layout.most_on_a_host()));
        }
        if !algorithm.traits().is_neighbourly {
            return algorithm.cost(query, &self.machine(0, self.layout.most_on_a_host()).compressing(coding));
        }
        // Only the link at the end of each run of consecutive ranks crosses the network.
        let [hosts, runs] = self.layout.groups_and_runs();
        let far = self.machine(0, runs.div_ceil(hosts)).compressing(coding);
        let near = self.machine(1, 1);
        let crossing = f64::from(runs) / f64::from(query.ranks);
        algorithm.cost(query, &Machine { hop_ns: far.hop_ns * crossing + near.hop_ns * (1.0 - crossing), ..far })
    }

    fn machine(&self, level: usize, speakers: u32) -> Machine {
        match level {
            0 => Machine::network(speakers, self.cpus, self.rails),
            _ => Machine::shared_memory(self.layout.most_on_a_host(), self.cpus),
        }
    }
}
