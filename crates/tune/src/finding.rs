//! What the tuner has found for one collective, and the rules that follow from it.

use tutti_plan::{AlgorithmSpec, Collective};
use tutti_settings::{Key, Rule, Table};

use crate::comparison::Comparison;
use crate::search::Tuned;

/// One collective at one point of the grid.
pub struct Finding {
    /// The calls and the communicators that it is about.
    pub key: Key,
    /// The sizes at which a rule may start.
    pub sizes: Vec<u64>,
    /// The choices for those sizes.
    pub tuned: Tuned,
    /// The tuner's own time.
    pub seconds: f64,
    /// The exhaustive search, if one was asked for.
    pub comparison: Option<Comparison>,
}

impl Finding {
    /// The first size that time did not suffice for.
    pub fn untuned_from(&self) -> Option<u64> {
        self.sizes.get(self.tuned.choices.len()).copied()
    }

    /// Puts its rules in place of the table's, for the sizes from `least` to `most` bytes. Without a bound, the first
    /// or the last rule holds for all sizes beyond it.
    pub fn enter(&self, table: &mut Table, least: Option<u64>, most: Option<u64>) {
        if self.tuned.choices.is_empty() {
            return;
        }
        let is_sized = self.key.collective != Collective::Barrier;
        let start = least.filter(|_| is_sized).unwrap_or(0);
        let limit = most.filter(|_| is_sized).map_or(u64::MAX, |bytes| bytes + 1);
        let rules = self.tuned.choices.iter().enumerate().map(|(at, choice)| Rule {
            key: self.key.clone(),
            from: if at == 0 { start } else { self.sizes[at] },
            algorithm_spec: Some(AlgorithmSpec::from(&choice.strategy)),
            segment: choice.segment,
            line: 0,
        });
        table.replace(&self.key, start..self.untuned_from().unwrap_or(limit), rules);
    }
}
