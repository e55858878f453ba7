//! Decides how a call runs: by the settings, or else the tuning table, or else the cost model.
//!
//! All that goes in is the same on every rank.

use std::cmp::Reverse;
use std::sync::Arc;

use tutti_plan::{Algorithm, Collective, Constraints, Placement, Query, Strategy};
use tutti_reduce::{DataType, Operation};
use tutti_settings::{Key, LevelChoice, Links, Rule, Settings, Table, TableChoice, short_size};

/// How much more than the cost model's own choice a rule may suffer from a narrow type before it is passed over.
const WIDENING_TOLERANCE: f64 = 1.05;

/// All that is chosen for a call ahead of time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The algorithm, or the hierarchy of them.
    pub strategy: Strategy,
    /// The bytes of the larger buffer in one pass of the schedule, unless the engine decides.
    pub segment: Option<usize>,
}

/// What decided a strategy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason<'a> {
    /// The `algorithm` setting.
    Forced,
    /// The cost model, among the algorithms that fold in rank order.
    Reproducible,
    /// The cost model, within the settings for hierarchies.
    Wished,
    /// The cost model, among the hierarchies that the `levels` setting asks for.
    Levelled,
    /// This rule of the table.
    Tuned(&'a Rule),
    /// The cost model alone.
    Modelled,
}

/// Makes the choices of one communicator.
#[derive(Debug)]
pub struct Chooser {
    /// Where the ranks are.
    pub placement: Placement,
    settings: Arc<Settings>,
    links: Links,
    table: Option<Arc<Table>>,
    /// The table's rules that cover these ranks, by falling precedence.
    rules: Box<[u32]>,
}

/// Whether the order of a reduction can change its bits. Integers wrap, and a least or greatest value is exact.
pub fn depends_on_order(collective: Collective, data_type: DataType, operation: Operation) -> bool {
    collective.reduces() && data_type.is_float() && !matches!(operation, Operation::Min | Operation::Max)
}

impl Chooser {
    /// `network` is what joins the hosts, if there are several. Its rails are the placement's.
    pub fn new(placement: Placement, network: Links, settings: Arc<Settings>, table: Option<Arc<Table>>) -> Self {
        let links = match placement.hosts() {
            1 => Links::of("shm"),
            _ => Links { rails: placement.rails(), ..network },
        };
        let mut this = Self { placement, settings, links, table, rules: Box::default() };
        let actual = this.key(Collective::Barrier);
        let all = this.table.as_ref().map_or(&[][..], |it| it.rules());
        this.rules = (0..).zip(all).filter(|(_, rule)| rule.key.covers(&actual)).map(|(at, _)| at).collect();
        this.rules.sort_by_key(|&at| Reverse(all[at as usize].precedence()));
        this
    }

    /// The job's table, whether or not it has rules for these ranks.
    pub fn table(&self) -> Option<&Arc<Table>> {
        self.table.as_ref()
    }

    /// The key of a rule that is measured on these ranks.
    pub fn key(&self, collective: Collective) -> Key {
        let hosts = self.placement.hosts();
        let ranks_per_host = self.placement.most_on_a_host();
        let cpus = Some(self.placement.cpus());
        let links = Some(self.links.clone());
        let is_reproducible = self.settings.reproducible && collective.reduces();
        Key { collective, is_reproducible, hosts, ranks_per_host, cpus, links }
    }

    fn rule(&self, query: &Query, is_ordered: bool) -> Option<&Rule> {
        let all = self.table.as_ref().filter(|_| query.collective != Collective::Alltoallv)?.rules();
        let has_begun = |Rule { key, from, .. }: &&Rule| {
            key.collective == query.collective.uniform() && (is_ordered || !key.is_reproducible) && *from <= query.bytes
        };
        let mut latest = Vec::from_iter(self.rules.iter().map(|&at| &all[at as usize]).filter(has_begun));
        latest.dedup_by(|earlier, later| earlier.key == later.key);
        latest.iter().find(|rule| !rule.is_silent()).or(latest.first()).copied()
    }

    /// The strategy of a rule, or why it does not hold for the call.
    fn follow(&self, rule: &Rule, query: &Query, is_ordered: bool) -> Result<Strategy, &'static str> {
        let algorithm_spec = rule.algorithm_spec.as_ref().ok_or("leaves it to the cost model")?;
        let strategy =
            self.placement.follow(algorithm_spec, query).ok_or("needs levels that these ranks do not have")?;
        if is_ordered && !strategy.keeps_rank_order(query.collective) {
            return Err("does not fold in rank order");
        }
        let usual_depth = self.placement.hosts().min(2) as usize;
        if query.widening > 1 && matches!(&strategy, Strategy::Layered(it) if it.depth() > usual_depth) {
            return Err("has levels within a host, each of which would round this narrow type once more");
        }
        // Tables are measured in f32.
        let penalty = |strategy: &Strategy| {
            self.placement.cost(strategy, query) / self.placement.cost(strategy, &Query { widening: 1, ..*query })
        };
        if query.widening > 1 && penalty(&strategy) > WIDENING_TOLERANCE * penalty(&self.modelled(query, is_ordered)) {
            return Err("was measured in f32, and would send this narrower type wide or round it on every rank");
        }
        Ok(strategy)
    }

    /// The cheapest of the deepest hierarchies, if the settings ask for levels within hosts and the call can take them.
    fn layered_within_hosts(&self, query: &Query, levels: &[Option<&'static Algorithm>]) -> Option<Strategy> {
        let is_asked = self.settings.hierarchy && matches!(self.settings.levels, LevelChoice::Numa | LevelChoice::L3);
        // Each level would round a narrow float once more.
        if !(is_asked && query.widening == 1) {
            return None;
        }
        let constraints = Constraints { flat: false, levels };
        let usual_depth = self.placement.hosts().min(2) as usize;
        let deeper =
            self.placement.hierarchies(query, &constraints).filter(|hierarchy| hierarchy.depth() > usual_depth);
        let priced = deeper.map(|hierarchy| {
            let depth = hierarchy.depth();
            let strategy = Strategy::Layered(hierarchy);
            ((Reverse(depth), self.placement.cost(&strategy, query)), strategy)
        });
        Some(priced.reduce(|best, next| if next.0 < best.0 { next } else { best })?.1)
    }

    /// The cost model's choice, whatever the settings and the table say.
    pub fn modelled(&self, query: &Query, is_ordered: bool) -> Strategy {
        if is_ordered {
            self.placement.choose_in_rank_order(query)
        } else {
            self.placement.choose(query, &Constraints::default())
        }
    }

    /// How the call runs, and why. `order_matters` is from [`depends_on_order`].
    pub fn choose(&self, query: &Query, order_matters: bool) -> (Choice, Reason<'_>) {
        let settings = &self.settings;
        let collective = query.collective;
        let is_ordered = settings.reproducible && order_matters;
        let choice = |strategy, segment| Choice { strategy, segment: settings.segment.bytes(collective).or(segment) };
        let forced = settings.algorithm.forced(collective);
        if let Some(forced) = forced.filter(|forced| !is_ordered || forced.keeps_rank_order(collective)) {
            return (choice(Strategy::Flat(forced), None), Reason::Forced);
        }
        let levels = settings.level_algorithms(collective);
        let spans_hosts = self.placement.hosts() > 1;
        if let Some(strategy) = self.layered_within_hosts(query, &levels).filter(|_| !is_ordered) {
            return (choice(strategy, None), Reason::Levelled);
        }
        if spans_hosts && !is_ordered && (!settings.hierarchy || levels.iter().any(Option::is_some)) {
            let constraints = Constraints { flat: !settings.hierarchy, levels: &levels };
            return (choice(self.placement.choose(query, &constraints), None), Reason::Wished);
        }
        let rule = self.rule(query, is_ordered);
        let tuned = rule.and_then(|rule| Some((rule, self.follow(rule, query, is_ordered).ok()?)));
        match tuned.filter(|(_, strategy)| settings.hierarchy || matches!(strategy, Strategy::Flat(_))) {
            Some((rule, strategy)) => (choice(strategy, rule.segment), Reason::Tuned(rule)),
            None => {
                let segment = rule.filter(|rule| rule.algorithm_spec.is_none()).and_then(|rule| rule.segment);
                let reason = if is_ordered { Reason::Reproducible } else { Reason::Modelled };
                (choice(self.modelled(query, is_ordered), segment), reason)
            }
        }
    }

    /// The reason for [`Self::choose`]'s strategy in words, with why the table had no say if it had none.
    pub fn why(&self, query: &Query, order_matters: bool) -> String {
        let (Choice { strategy, .. }, reason) = self.choose(query, order_matters);
        let least = format!("the cost model's {:.2} us is the least", self.placement.cost(&strategy, query) / 1e3);
        let silence = || self.silence(query, reason == Reason::Reproducible);
        match reason {
            Reason::Forced => "the `algorithm` setting forces it".into(),
            Reason::Wished => format!("{least} that `hierarchy`, `network_algorithm` and `host_algorithm` allow"),
            Reason::Levelled => format!("{least} with the levels that the `levels` setting asks for"),
            Reason::Tuned(rule) => {
                format!("{} has it for {}, from size {}", self.cite(rule), rule.key, short_size(rule.from))
            }
            Reason::Reproducible => format!("`reproducible` needs rank order, in which {least}; {}", silence()),
            Reason::Modelled => format!("{least}; {}", silence()),
        }
    }

    fn cite(&self, rule: &Rule) -> String {
        let path = self.table.iter().map(|table| table.path.display().to_string()).collect::<String>();
        format!("line {} of the tuning table {path}", rule.line)
    }

    fn silence(&self, query: &Query, is_ordered: bool) -> String {
        match (&self.table, self.rule(query, is_ordered)) {
            _ if query.ranks == 1 || query.collective == Collective::Alltoallv => "there is nothing to tune".into(),
            (_, Some(rule)) => {
                let why = self.follow(rule, query, is_ordered).err().unwrap_or("has stages, but `hierarchy` is off");
                format!("{} {why}", self.cite(rule))
            }
            (Some(table), None) => {
                format!(
                    "the tuning table {} has no rule for it on {}",
                    table.path.display(),
                    self.key(query.collective)
                )
            }
            (None, _) if self.settings.table == TableChoice::Off => "the `table` setting is off".into(),
            (None, _) => "there is no tuning table for this kind of machine, which `tutti tune` would make".into(),
        }
    }
}

impl Reason<'_> {
    /// As `chosen_by` has it in the commands' JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forced => "algorithm_setting",
            Self::Reproducible => "reproducible_setting",
            Self::Wished => "hierarchy_settings",
            Self::Levelled => "levels_setting",
            Self::Tuned(_) => "tuning_table",
            Self::Modelled => "cost_model",
        }
    }
}
