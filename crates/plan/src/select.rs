//! Decides how a call runs: by the user's settings, or else a tuning table's rule, or else a cost model.
//!
//! The host engine, the GPU engine and the simulator all call [`select`]. They differ only in their [`CostModel`].
//! All that goes in must be the same on every rank.

use crate::{Algorithm, AlgorithmSpec, Collective, Constraints, Query, Strategy};

/// What the user's settings say about one call.
#[derive(Clone, Debug)]
pub struct Preferences {
    /// Runs the whole call, if it can.
    pub algorithm: Option<Algorithm>,
    /// Runs the stages between hosts, and those within a host, wherever it can.
    pub level_algorithms: [Option<Algorithm>; 2],
    /// Whether the call may run in stages.
    pub allows_hierarchy: bool,
    /// Whether NUMA nodes or L3 caches are to have stages of their own.
    pub wants_levels_within_hosts: bool,
    /// Whether only algorithms that [fold in rank order](Algorithm::keeps_rank_order) will do.
    pub needs_rank_order: bool,
    /// The bytes of the larger buffer in one segment.
    pub segment: Option<usize>,
}

impl Default for Preferences {
    fn default() -> Self {
        Self {
            algorithm: None,
            level_algorithms: [None, None],
            allows_hierarchy: true,
            wants_levels_within_hosts: false,
            needs_rank_order: false,
            segment: None,
        }
    }
}

/// What a tuning table says about one call.
#[derive(Clone, Copy, Debug)]
pub struct Tuned<'a> {
    /// Without one, the cost model picks.
    pub algorithm_spec: Option<&'a AlgorithmSpec>,
    /// Without one, the engine decides.
    pub segment: Option<usize>,
}

/// Prices strategies for the ranks and links of one communicator.
pub trait CostModel {
    /// Whether the engine can run `collective` by `algorithm` alone.
    fn can_run(&self, algorithm: &Algorithm, collective: Collective) -> bool {
        algorithm.supports(collective)
    }

    /// Whether the ranks are on several hosts, or for another reason usually run in stages.
    fn has_levels(&self) -> bool;

    /// The nanoseconds that a call should take.
    fn cost(&self, strategy: &Strategy, query: &Query) -> f64;

    /// The strategy that should be fastest among those that meet the constraints.
    fn cheapest(&self, query: &Query, constraints: &Constraints) -> Strategy;

    /// The same among the algorithms that fold in rank order.
    fn cheapest_in_rank_order(&self, query: &Query) -> Strategy;

    /// The cheapest of the deepest hierarchies, if any has levels within a host.
    fn deepest(&self, _query: &Query, _constraints: &Constraints) -> Option<Strategy> {
        None
    }

    /// The strategy that a table's rule gives here, or why it gives none.
    ///
    /// # Errors
    ///
    /// The end of a sentence about the rule.
    fn follow(&self, _algorithm_spec: &AlgorithmSpec, _query: &Query) -> Result<Strategy, &'static str> {
        Err("is for host memory")
    }
}

/// All that is chosen for a call ahead of time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The algorithm, or the hierarchy of them.
    pub strategy: Strategy,
    /// The bytes of the larger buffer in one segment, unless the engine decides.
    pub segment: Option<usize>,
}

/// What decided a strategy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// [`Preferences::algorithm`].
    Forced,
    /// The same, where that algorithm is a file's.
    File,
    /// The cost model, among the algorithms that fold in rank order.
    Reproducible,
    /// The cost model, within the settings for hierarchies.
    Constrained,
    /// The cost model, among the hierarchies with levels within hosts.
    Levelled,
    /// The table's rule.
    Tuned,
    /// The cost model alone.
    Modelled,
}

impl Reason {
    /// The value of `chosen_by` in the commands' JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forced => "algorithm_setting",
            Self::File => "schedules_setting",
            Self::Reproducible => "reproducible_setting",
            Self::Constrained => "hierarchy_settings",
            Self::Levelled => "levels_setting",
            Self::Tuned => "tuning_table",
            Self::Modelled => "cost_model",
        }
    }
}

/// How a call runs, and why.
pub fn select(
    model: &impl CostModel,
    query: &Query,
    preferences: &Preferences,
    rule: Option<Tuned>,
) -> (Choice, Reason) {
    let collective = query.collective;
    let needs_rank_order = preferences.needs_rank_order;
    let choice = |strategy, segment| Choice { strategy, segment: preferences.segment.or(segment) };

    if let Some(forced) = &preferences.algorithm
        && model.can_run(forced, collective)
        && (!needs_rank_order || forced.keeps_rank_order(collective))
    {
        let reason = if forced.is_built_in() { Reason::Forced } else { Reason::File };
        return (choice(Strategy::Flat(forced.clone()), None), reason);
    }

    let constraints = Constraints { flat: !preferences.allows_hierarchy, levels: &preferences.level_algorithms };
    // Each level would round a narrow float once more.
    let wants_depth = preferences.allows_hierarchy && preferences.wants_levels_within_hosts && query.widening == 1;
    if wants_depth
        && !needs_rank_order
        && let Some(strategy) = model.deepest(query, &constraints)
    {
        return (choice(strategy, None), Reason::Levelled);
    }

    let is_constrained = constraints.flat || constraints.levels.iter().any(Option::is_some);
    if is_constrained && !needs_rank_order && model.has_levels() {
        return (choice(model.cheapest(query, &constraints), None), Reason::Constrained);
    }

    if let Some(rule) = rule
        && let Ok(strategy) = follow_rule(model, query, preferences, rule)
    {
        return (choice(strategy, rule.segment), Reason::Tuned);
    }

    let segment = rule.filter(|rule| rule.algorithm_spec.is_none()).and_then(|rule| rule.segment);
    let reason = if needs_rank_order { Reason::Reproducible } else { Reason::Modelled };
    (choice(untuned(model, query, needs_rank_order), segment), reason)
}

/// The cost model's choice, whatever the other settings and the table say.
pub fn untuned(model: &impl CostModel, query: &Query, needs_rank_order: bool) -> Strategy {
    if needs_rank_order { model.cheapest_in_rank_order(query) } else { model.cheapest(query, &Constraints::default()) }
}

/// The strategy of a table's rule.
///
/// # Errors
///
/// Why the rule does not hold for the call, as the end of a sentence about the rule.
pub fn follow_rule(
    model: &impl CostModel,
    query: &Query,
    preferences: &Preferences,
    rule: Tuned,
) -> Result<Strategy, &'static str> {
    /// A narrow type makes every strategy dearer. This limits how much more it may slow a table's rule than the cost
    /// model's own choice, as a ratio.
    const WIDENING_TOLERANCE: f64 = 1.05;

    let strategy = model.follow(rule.algorithm_spec.ok_or("leaves it to the cost model")?, query)?;
    if preferences.needs_rank_order && !strategy.keeps_rank_order(query.collective) {
        return Err("does not fold in rank order");
    }
    // Tables are measured in f32.
    let in_f32 = Query { widening: 1, ..*query };
    let penalty = |strategy: &Strategy| model.cost(strategy, query) / model.cost(strategy, &in_f32);
    if query.widening > 1
        && penalty(&strategy) > WIDENING_TOLERANCE * penalty(&untuned(model, query, preferences.needs_rank_order))
    {
        return Err("was measured in f32, and would send this narrower type wide or round it on every rank");
    }
    if !preferences.allows_hierarchy && matches!(strategy, Strategy::Layered(_)) {
        return Err("has stages, but `hierarchy` is off");
    }
    Ok(strategy)
}
