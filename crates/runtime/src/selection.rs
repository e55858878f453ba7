//! Gives the selector what it needs for a communicator's calls in host memory, and puts its reasons in words.
//!
//! All that goes in is the same on every rank.

use std::cmp::Reverse;
use std::sync::{Arc, OnceLock};

use tutti_plan::{
    Algorithm, Choice, Coding, Collective, CostModel, Placement, Preferences, Query, Rank, Reason, Strategy, Task,
    Tuned, follow_rule, select,
};
use tutti_reduce::{DataType, Operation};
use tutti_settings::{Key, LevelChoice, Links, Rule, Settings, Table, TableChoice, short_size};

use crate::tables::Tuning;

/// The sizes that an alltoallv's envelopes may have, and the most for all of one rank's together.
const ENVELOPE_BYTES: [usize; 7] = [4096, 2048, 1024, 512, 256, 128, 64];
const ALL_ENVELOPES_BYTES: u64 = 8 << 20;

/// A communicator's placement, settings, tuning table and schedule files.
#[derive(Debug)]
pub struct Selection {
    /// Where the ranks are.
    pub placement: Placement,
    settings: Arc<Settings>,
    links: Links,
    pub(crate) tuning: Tuning,
    /// The table's rules that cover these ranks, by falling precedence.
    rules: Box<[u32]>,
    envelope_bytes: OnceLock<Option<usize>>,
}

/// Whether the order of a reduction can change its bits. Integers wrap, and a least or greatest value is exact.
pub fn depends_on_order(collective: Collective, data_type: DataType, operation: Operation) -> bool {
    collective.reduces() && data_type.is_float() && !matches!(operation, Operation::Min | Operation::Max)
}

impl Selection {
    /// `network` is what joins the hosts, if there are several. Its rails are the placement's.
    pub fn new(placement: Placement, network: Links, settings: Arc<Settings>, tuning: Tuning) -> Self {
        let links = match placement.hosts() {
            1 => Links::of("shm"),
            _ => Links { rails: placement.rails(), ..network },
        };
        let mut this =
            Self { placement, settings, links, tuning, rules: Box::default(), envelope_bytes: OnceLock::new() };
        let actual = this.key(Collective::Barrier);
        let all = this.tuning.table.as_ref().map_or(&[][..], |it| it.rules());
        this.rules = (0..).zip(all).filter(|(_, rule)| rule.key.covers(&actual)).map(|(at, _)| at).collect();
        this.rules.sort_by_key(|&at| Reverse(all[at as usize].precedence()));
        this
    }

    /// The job's table, whether or not it has rules for these ranks.
    pub fn table(&self) -> Option<&Arc<Table>> {
        self.tuning.table.as_ref()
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

    /// The table's rule for a call, whether or not the call follows it.
    pub fn rule(&self, query: &Query, order_matters: bool) -> Option<&Rule> {
        let is_ordered = self.settings.reproducible && order_matters;
        let all = self.table().filter(|_| query.collective != Collective::Alltoallv)?.rules();
        let has_begun = |Rule { key, from, .. }: &&Rule| {
            key.collective == query.collective.uniform() && (is_ordered || !key.is_reproducible) && *from <= query.bytes
        };
        let mut latest = Vec::from_iter(self.rules.iter().map(|&at| &all[at as usize]).filter(has_begun));
        latest.dedup_by(|earlier, later| earlier.key == later.key);
        latest.iter().find(|rule| !rule.is_silent()).or(latest.first()).copied()
    }

    fn preferences(&self, collective: Collective, order_matters: bool) -> Preferences {
        let settings = &self.settings;
        Preferences {
            algorithm: settings.algorithm.forced(collective),
            level_algorithms: settings.level_algorithms(collective),
            allows_hierarchy: settings.hierarchy,
            wants_levels_within_hosts: matches!(settings.levels, LevelChoice::Numa | LevelChoice::L3),
            needs_rank_order: settings.reproducible && order_matters,
            segment: settings.segment.bytes(collective),
        }
    }

    /// How the call runs, and why. `order_matters` is from [`depends_on_order`].
    pub fn choose(&self, query: &Query, root: Rank, order_matters: bool) -> (Choice, Reason) {
        let mut preferences = self.preferences(query.collective, order_matters);
        let fits = |file: &&Algorithm| self.misfit(file, query, root, order_matters).is_none();
        if let Some(file) = self.files_for(query.collective).find(fits) {
            preferences.algorithm = Some(file.clone());
        }
        let rule = self.rule(query, order_matters).filter(|rule| rule.file().as_ref().is_none_or(fits));
        select(&self.placement, query, &preferences, rule.map(tuned))
    }

    /// Those of the `schedules` setting.
    pub(crate) fn files_for(&self, collective: Collective) -> impl Iterator<Item = &Algorithm> {
        self.tuning.schedules.iter().filter(move |file| file.supports(collective))
    }

    /// Why a call cannot run a schedule file, as the end of a sentence about the file.
    pub(crate) fn misfit(&self, file: &Algorithm, query: &Query, root: Rank, order_matters: bool) -> Option<String> {
        let &Query { collective, ranks, .. } = query;
        let breaks_order = self.settings.reproducible && order_matters && !file.keeps_rank_order(collective);
        let order = || breaks_order.then(|| "does not fold in rank order, which `reproducible` needs".into());
        file.misfit(&Task { collective, ranks, rank: 0, root }).or_else(order)
    }

    /// How a call in int8 runs across hosts. Most algorithms would quantise a value too often, so neither the settings
    /// nor the table pick one. There is no such choice for another format, or on one host.
    pub fn choose_for_int8(&self, query: &Query, coding: Coding) -> Option<Choice> {
        let strategy = self.placement.choose_for_int8(query, coding)?;
        Some(Choice { strategy, segment: self.settings.segment.bytes(query.collective) })
    }

    /// If an alltoallv begins with a hierarchical alltoall of envelopes, their size. It is the largest for which that
    /// takes at most half as long as an empty message between each pair of ranks.
    pub fn envelope_bytes(&self) -> Option<usize> {
        *self.envelope_bytes.get_or_init(|| {
            let ranks = self.placement.ranks();
            let query = |collective, block| Query { collective, ranks, bytes: u64::from(ranks) * block, widening: 1 };
            let pairwise = query(Collective::Alltoallv, 0);
            let (flat, reason) = self.choose(&pairwise, 0, false);
            let pays = |&bytes: &usize| {
                let envelopes = query(Collective::Alltoall, bytes as u64);
                let strategy = self.choose(&envelopes, 0, false).0.strategy;
                matches!(strategy, Strategy::Layered(_))
                    && envelopes.bytes <= ALL_ENVELOPES_BYTES
                    && 2.0 * self.placement.cost(&strategy, &envelopes)
                        <= self.placement.cost(&flat.strategy, &pairwise)
            };
            ENVELOPE_BYTES.into_iter().filter(|_| self.placement.hosts() > 1 && reason != Reason::Forced).find(pays)
        })
    }

    /// The reason for [`Self::choose`]'s strategy in words, with why the table had no say if it had none.
    pub fn why(&self, query: &Query, root: Rank, order_matters: bool) -> String {
        let (Choice { strategy, .. }, reason) = self.choose(query, root, order_matters);
        let least = format!("the cost model's {:.2} us is the least", self.placement.cost(&strategy, query) / 1e3);
        let untuned = || self.why_untuned(query, root, order_matters);
        match reason {
            Reason::Forced => "the `algorithm` setting forces it".into(),
            Reason::File => "the `schedules` setting names it".into(),
            Reason::Constrained => format!("{least} that `hierarchy`, `network_algorithm` and `host_algorithm` allow"),
            Reason::Levelled => format!("{least} with the levels that the `levels` setting asks for"),
            Reason::Tuned => {
                let rule = self.rule(query, order_matters).expect("a tuned call has a rule");
                format!("{} has it for {}, from size {}", self.cite(rule), rule.key, short_size(rule.from))
            }
            Reason::Reproducible => format!("`reproducible` needs rank order, in which {least}; {}", untuned()),
            Reason::Modelled => format!("{least}; {}", untuned()),
        }
    }

    fn cite(&self, rule: &Rule) -> String {
        let path = self.table().into_iter().map(|table| table.path.display().to_string()).collect::<String>();
        format!("line {} of the tuning table {path}", rule.line)
    }

    fn why_untuned(&self, query: &Query, root: Rank, order_matters: bool) -> String {
        match (self.table(), self.rule(query, order_matters)) {
            _ if let (Collective::Alltoallv, Some(bytes)) = (query.collective, self.envelope_bytes()) => {
                format!("only blocks that do not fit an envelope of {bytes} bytes need it, after an alltoall of those")
            }
            _ if query.ranks == 1 || query.collective == Collective::Alltoallv => "there is nothing to tune".into(),
            (_, Some(rule))
                if let Some(file) = rule.file()
                    && let Some(why) = self.misfit(file, query, root, order_matters) =>
            {
                format!("{} names {file}, which {why}", self.cite(rule))
            }
            (_, Some(rule)) => {
                let preferences = self.preferences(query.collective, order_matters);
                let why = follow_rule(&self.placement, query, &preferences, tuned(rule)).err().unwrap_or_default();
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

fn tuned(rule: &Rule) -> Tuned<'_> {
    Tuned { algorithm_spec: rule.algorithm_spec.as_ref(), segment: rule.segment }
}
