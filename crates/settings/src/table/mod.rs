//! Tuning tables: which strategy and segment a collective takes, by hosts, ranks a host and size.

mod links;
mod place;
mod read;
#[cfg(test)]
mod tests;
mod write;

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

pub use links::Links;
pub use place::TableChoice;
pub(crate) use place::folder;
use tutti_plan::{Algorithm, AlgorithmSpec, Collective};

/// The newest format that this release understands.
const VERSION: u64 = 2;
/// The first format whose rules may name schedule files.
const VERSION_WITH_FILES: u64 = 2;

/// The rules for one kind of machine.
#[derive(Clone, Debug)]
pub struct Table {
    /// Where it was read, or is to be written.
    pub path: PathBuf,
    /// The kind of machine; any if there is none.
    pub machine: Option<String>,
    machine_line: usize,
    /// No two have the same key and start.
    rules: Vec<Rule>,
}

/// What a rule is for, apart from the size.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    /// A form with one count, which stands for that with counts too.
    pub collective: Collective,
    /// Whether it is only for the calls that the `reproducible` setting has fold in rank order.
    pub is_reproducible: bool,
    /// How many hosts the communicator spans.
    pub hosts: u32,
    /// The ranks on the host that has most.
    pub ranks_per_host: u32,
    /// The CPUs that those can keep busy; any number if there is none.
    pub cpus: Option<u32>,
    /// What joins the ranks that are furthest apart; anything if there is none.
    pub links: Option<Links>,
}

/// One row of a table. It holds up to the start of the next with its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// What it is for.
    pub key: Key,
    /// The least size of the larger buffer.
    pub from: u64,
    /// Without one, the cost model picks.
    pub algorithm_spec: Option<AlgorithmSpec>,
    /// Without one, the library decides.
    pub segment: Option<usize>,
    /// Where it was read, from 1.
    pub line: usize,
}

impl Key {
    /// Whether rules with this key hold for the ranks of `actual`, whatever the call.
    pub fn covers(&self, actual: &Self) -> bool {
        (self.hosts, self.ranks_per_host) == (actual.hosts, actual.ranks_per_host)
            && self.cpus.is_none_or(|cpus| Some(cpus.min(self.ranks_per_host)) == actual.cpus)
            && self.links.as_ref().is_none_or(|links| actual.links.as_ref().is_some_and(|actual| links.covers(actual)))
    }

    /// The first column, such as `scan` or `reproducible scan`.
    pub fn calls(&self) -> String {
        format!("{}{}", if self.is_reproducible { "reproducible " } else { "" }, self.collective)
    }
}

impl Rule {
    /// Orders the rules that cover a call: by how much their keys name, and those of one key by their start.
    pub fn precedence(&self) -> impl Ord + use<> {
        let Key { is_reproducible, cpus, links, .. } = &self.key;
        (*is_reproducible, cpus.is_some(), links.as_ref().map(|links| links.provider.is_some()), self.from)
    }

    /// The algorithm of the schedule file that it names, if it names one.
    pub fn file(&self) -> Option<&Algorithm> {
        self.algorithm_spec.as_ref()?.given()
    }

    /// Whether it only ends the rule before it, and leaves its sizes to keys that name less.
    pub fn is_silent(&self) -> bool {
        self.algorithm_spec.is_none() && self.segment.is_none()
    }
}

impl Table {
    /// The largest file that is read, which is about 10,000 rules.
    pub const MAX_BYTES: usize = 1 << 20;

    /// A table without rules.
    pub fn new(path: PathBuf, machine: &str) -> Self {
        Self { path, machine: Some(machine.into()), machine_line: 0, rules: Vec::new() }
    }

    /// All its rules.
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Puts `rules`, which have `key` and start within `sizes`, in place of what held for those sizes.
    pub fn replace(&mut self, key: &Key, sizes: Range<u64>, rules: impl IntoIterator<Item = Rule>) {
        let beyond = self.rules.iter().filter(|rule| rule.key == *key && rule.from <= sizes.end);
        let open = Rule { key: key.clone(), from: 0, algorithm_spec: None, segment: None, line: 0 };
        let resumed = Rule { from: sizes.end, ..beyond.max_by_key(|rule| rule.from).cloned().unwrap_or(open) };
        self.rules.retain(|rule| rule.key != *key || !(sizes.start..=sizes.end).contains(&rule.from));
        self.rules.extend(rules.into_iter().chain((sizes.end < u64::MAX).then_some(resumed)));
        self.rules.sort_by_cached_key(|Rule { key, from, .. }| {
            let ranks = (key.hosts, key.ranks_per_host, key.cpus, key.links.clone());
            (ranks, key.is_reproducible, key.collective as u8, *from)
        });
        self.rules.dedup_by(|next, rule| {
            (&next.key, &next.algorithm_spec, next.segment) == (&rule.key, &rule.algorithm_spec, rule.segment)
        });
    }
}

/// The ranks, such as `2 hosts x 4 ranks on 4 CPUs, tcp`.
impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |count: u32, what: &str| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
        write!(out, "{} x {}", counted(self.hosts, "host"), counted(self.ranks_per_host, "rank"))?;
        self.cpus.iter().try_for_each(|&cpus| write!(out, " on {}", counted(cpus, "CPU")))?;
        self.links.iter().try_for_each(|links| write!(out, ", {links}"))
    }
}
