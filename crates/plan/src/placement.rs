//! Where a communicator's ranks are, on one host or many, and the host engine's cost model for that placement.

use std::cmp::Reverse;
use std::collections::HashSet;

use crate::{
    ALGORITHMS, Algorithm, AlgorithmSpec, BadLayout, Cluster, Coding, Collective, Constraints, CostModel, Hierarchy,
    Layout, Machine, Query, Rank, Shape, Stage, Strategy, WireFormat, cheapest_algorithm,
};

/// All that ranks know alike about where they are.
#[derive(Debug, PartialEq)]
pub struct Placement {
    ranks: u32,
    hosts: u32,
    cpus: u32,
    rails: u32,
    /// One for the hosts, if there are several, and one more for each level within them.
    clusters: Box<[Cluster]>,
}

impl Placement {
    /// `ranks` ranks that share memory and `cpus` CPUs.
    pub fn one_host(ranks: u32, cpus: u32) -> Self {
        Self { ranks, hosts: 1, cpus, rails: 1, clusters: Box::default() }
    }

    /// `levels` are as for a [`Layout`], hosts first. `cpus` is the number of CPUs that the ranks share on the host
    /// with the most ranks.
    ///
    /// # Errors
    ///
    /// If the labels make no layout.
    pub fn new(levels: &[&[u32]], cpus: u32, rails: u32) -> Result<Self, BadLayout> {
        let labels = levels.first().copied().unwrap_or_default();
        let hosts = labels.iter().collect::<HashSet<_>>().len() as u32;
        let cluster = |depth: usize| Layout::new(&levels[..depth]).map(|layout| Cluster { layout, cpus, rails });
        let depths = if hosts == 1 { 2 } else { levels.len().min(1) }..=levels.len();
        Ok(Self {
            ranks: labels.len() as u32,
            hosts,
            cpus,
            rails,
            clusters: depths.map(cluster).collect::<Result<_, _>>()?,
        })
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// How many hosts they are on.
    pub fn hosts(&self) -> u32 {
        self.hosts
    }

    /// The ranks on the host that has most.
    pub fn most_on_a_host(&self) -> u32 {
        self.across_hosts().map_or(self.ranks, |cluster| cluster.layout.most_on_a_host())
    }

    /// The CPUs that the ranks of that host can keep busy.
    pub fn cpus(&self) -> u32 {
        self.cpus.min(self.most_on_a_host())
    }

    /// The network paths of a host.
    pub fn rails(&self) -> u32 {
        self.rails
    }

    /// The levels of a hierarchy that has none within hosts.
    fn usual_depth(&self) -> usize {
        self.hosts.min(2) as usize
    }

    fn across_hosts(&self) -> Option<&Cluster> {
        self.clusters.first().filter(|_| self.hosts > 1)
    }

    /// The first cluster over which `collective` has stages at `depth` levels.
    fn cluster(&self, collective: Collective, depth: usize) -> Option<&Cluster> {
        let most = if collective == Collective::Alltoall { 2 } else { usize::MAX };
        self.clusters.iter().find(|cluster| depth > 1 && cluster.layout.tree(collective).tiers.len().min(most) == depth)
    }

    fn cluster_of(&self, hierarchy: &Hierarchy) -> &Cluster {
        self.cluster(hierarchy.collective(), hierarchy.depth()).expect("the hierarchy was made for this placement")
    }

    /// What [`Strategy::schedule`] needs for a strategy of this placement.
    pub fn layout(&self, strategy: &Strategy) -> Option<&Layout> {
        match strategy {
            Strategy::Flat(_) => None,
            Strategy::Layered(hierarchy) => Some(&self.cluster_of(hierarchy).layout),
        }
    }

    /// The best hierarchy of each depth and shape.
    pub fn hierarchies(&self, query: &Query, constraints: &Constraints) -> impl Iterator<Item = Hierarchy> {
        let clusters = (2..self.clusters.len() + 2).filter_map(|depth| self.cluster(query.collective, depth));
        clusters.flat_map(|cluster| cluster.hierarchies(query, constraints))
    }

    /// The [hierarchies](Self::hierarchies), and then every flat algorithm that the cost model may pick.
    pub fn candidates(&self, query: &Query, constraints: &Constraints) -> impl Iterator<Item = Strategy> {
        let flat = ALGORITHMS.iter().filter(|algorithm| algorithm.is_candidate(query.collective));
        self.hierarchies(query, constraints).map(Strategy::Layered).chain(flat.cloned().map(Strategy::Flat))
    }

    /// The nanoseconds that one stage of `query` should take alone under `algorithm`.
    pub fn stage_cost(&self, hierarchy: &Hierarchy, stage: &Stage, algorithm: &Algorithm, query: &Query) -> f64 {
        let (query, machine) = self.cluster_of(hierarchy).load(stage, hierarchy.shape(), query);
        algorithm.cost(&query, &machine)
    }

    /// The nanoseconds that a call should take when what crosses hosts is coded.
    pub fn compressed_cost(&self, strategy: &Strategy, query: &Query, coding: Coding) -> f64 {
        match (strategy, self.across_hosts()) {
            (Strategy::Layered(hierarchy), _) => self.cluster_of(hierarchy).compressed_cost(strategy, query, coding),
            (_, Some(cluster)) => cluster.compressed_cost(strategy, query, coding),
            (Strategy::Flat(algorithm), None) => algorithm.cost(query, &Machine::one_host(self.ranks, self.cpus)),
        }
    }

    /// [`Cluster::choose_for_int8`], if that is the format and there are several hosts.
    pub fn choose_for_int8(&self, query: &Query, coding: Coding) -> Option<Strategy> {
        let cluster = self.across_hosts().filter(|_| coding.format == WireFormat::Int8)?;
        Some(cluster.choose_for_int8(query, coding))
    }

    /// A number for the team in which `rank` runs a stage when rank 0 is the root, if it runs it.
    pub fn team(&self, hierarchy: &Hierarchy, stage: &Stage, rank: Rank) -> Option<u32> {
        hierarchy.team(stage, rank, &self.cluster_of(hierarchy).layout)
    }
}

impl CostModel for Placement {
    fn has_levels(&self) -> bool {
        self.hosts > 1
    }

    fn cost(&self, strategy: &Strategy, query: &Query) -> f64 {
        self.compressed_cost(strategy, query, Coding::PLAIN)
    }

    fn cheapest(&self, query: &Query, constraints: &Constraints) -> Strategy {
        match self.across_hosts() {
            Some(cluster) => cluster.choose(query, constraints),
            None => Strategy::Flat(cheapest_algorithm(query, &Machine::one_host(self.ranks, self.cpus)).clone()),
        }
    }

    fn cheapest_in_rank_order(&self, query: &Query) -> Strategy {
        let able = ALGORITHMS.iter().filter(|algorithm| algorithm.keeps_rank_order(query.collective));
        let cost = |algorithm: &Algorithm| self.cost(&Strategy::Flat(algorithm.clone()), query);
        Strategy::Flat(crate::cost::cheapest_by(able, query, cost).clone())
    }

    fn deepest(&self, query: &Query, constraints: &Constraints) -> Option<Strategy> {
        let deeper = self.hierarchies(query, constraints).filter(|hierarchy| hierarchy.depth() > self.usual_depth());
        let priced = deeper.map(|hierarchy| {
            let depth = hierarchy.depth();
            let strategy = Strategy::Layered(hierarchy);
            ((Reverse(depth), self.cost(&strategy, query)), strategy)
        });
        let (_, best) = priced.reduce(|best, next| if next.0 < best.0 { next } else { best })?;
        Some(best)
    }

    fn follow(&self, algorithm_spec: &AlgorithmSpec, query: &Query) -> Result<Strategy, &'static str> {
        let cluster = self.cluster(query.collective, algorithm_spec.depth());
        let fill =
            |stage: &Stage, shape: Shape| cluster.expect("stages have a layout").pick(stage, shape, query).clone();
        let strategy = algorithm_spec.follow(query.collective, cluster.map(|cluster| &cluster.layout), fill);
        match strategy.ok_or("needs levels that these ranks do not have")? {
            Strategy::Layered(hierarchy) if query.widening > 1 && hierarchy.depth() > self.usual_depth() => {
                Err("has levels within a host, each of which would round this narrow type once more")
            }
            strategy => Ok(strategy),
        }
    }
}
