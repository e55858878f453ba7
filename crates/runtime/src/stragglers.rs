//! Ranks a job's ranks by how long they have kept others waiting, and tells a slow rank from chance.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::health::ledger::PERIODS;

/// A slow rank keeps others waiting for at least this share of the time more than the median rank does.
const LEAST_EXCESS: f32 = 0.02;
/// It does so in at least this many of the recent periods.
const LEAST_PERIODS: usize = 6;

/// How long one rank has kept others waiting.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Straggler {
    /// The rank.
    pub rank: usize,
    /// The time during which some other rank waited for it, while it was not waiting itself.
    pub delayed_others: Duration,
    /// The share of the recent time that it has cost the others beyond what the median rank has, from 0 to 1.
    pub recent_cost: f64,
    /// Whether that cost is too steady to be chance.
    pub is_slow: bool,
}

/// What is known of each rank of one job.
#[derive(Default)]
pub struct Delays(BTreeMap<usize, (Duration, Vec<f32>)>);

/// The lower median, which of two ranks is the faster.
fn median(values: impl Iterator<Item = f32>) -> f32 {
    let mut values = Vec::from_iter(values);
    values.sort_unstable_by(f32::total_cmp);
    values.get(values.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
}

impl Delays {
    /// Adds what `rank` has caused in one communicator, and the rank's recent shares in all.
    pub fn add(&mut self, rank: usize, delayed_others: Duration, recent_shares: &[f32]) {
        let (total, shares) = self.0.entry(rank).or_default();
        *total = total.saturating_add(delayed_others);
        *shares = recent_shares.into();
    }

    /// The slow ranks and then the others, each in the order of their delays, the longest first.
    pub fn ranking(&self) -> Vec<Straggler> {
        let usual = |period| median(self.0.values().filter_map(|(_, shares)| shares.get(period).copied()));
        let usual = Vec::from_iter((0..PERIODS).map(usual));
        let judge = |(&rank, (total, shares)): (&usize, &(Duration, Vec<f32>))| {
            let excess = || shares.iter().zip(&usual).map(|(share, usual)| share - usual);
            Straggler {
                rank,
                delayed_others: *total,
                recent_cost: median(excess()).max(0.0).into(),
                is_slow: excess().filter(|&excess| excess >= LEAST_EXCESS).count() >= LEAST_PERIODS,
            }
        };
        let mut ranking = Vec::from_iter(self.0.iter().map(judge));
        ranking.sort_by_key(|it| std::cmp::Reverse((it.is_slow, it.delayed_others)));
        ranking
    }
}
