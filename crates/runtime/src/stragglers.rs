//! Ranks a job's ranks by how long they have kept others waiting, and tells a slow rank from chance.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::health::ledger::PERIODS;

/// A slow rank keeps others waiting for at least this share of the time more than the median rank does.
const LEAST_EXCESS: f32 = 0.02;
/// Its excess is also at least this part of the median rank's share, and this many times the ranks' spread from one
/// period to the next. The latter is about four standard errors.
const LEAST_RELATIVE_EXCESS: f32 = 0.2;
const LEAST_SPREADS: f32 = 1.5;
/// And it is at least this part of the greatest excess. A lesser delay hides behind that one, and costs nothing.
const LEAST_PART_OF_GREATEST: f32 = 2.0 / 3.0;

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

/// The mean of the middle half. A single long delay, such as a checkpoint's, does not change it.
fn typical(shares: &[f32]) -> f32 {
    let mut shares = shares.to_vec();
    shares.sort_unstable_by(f32::total_cmp);
    let middle = &shares[shares.len() / 4..shares.len() - shares.len() / 4];
    middle.iter().sum::<f32>() / middle.len().max(1) as f32
}

fn standard_deviation(values: &[f32]) -> f32 {
    let mean = values.iter().sum::<f32>() / values.len().max(1) as f32;
    (values.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / (values.len().max(2) - 1) as f32).sqrt()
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
        let all_shares = || self.0.values().map(|(_, shares)| shares);
        let usual = median(all_shares().map(|shares| typical(shares)));
        let in_period = |period| median(all_shares().filter_map(|shares| shares.get(period).copied()));
        let in_periods = Vec::from_iter((0..PERIODS).map(in_period));
        let spread = median(all_shares().map(|shares| {
            standard_deviation(&Vec::from_iter(shares.iter().zip(&in_periods).map(|(own, usual)| own - usual)))
        }));
        let least = LEAST_EXCESS.max(LEAST_RELATIVE_EXCESS * usual).max(LEAST_SPREADS * spread);
        let greatest = all_shares().map(|shares| typical(shares) - usual).fold(0.0, f32::max);
        let least = least.max(LEAST_PART_OF_GREATEST * greatest);
        let judge = |(&rank, (total, shares)): (&usize, &(Duration, Vec<f32>))| {
            let excess = typical(shares) - usual;
            let is_slow = shares.len() == PERIODS && excess >= least;
            Straggler { rank, delayed_others: *total, recent_cost: excess.max(0.0).into(), is_slow }
        };
        let mut ranking = Vec::from_iter(self.0.iter().map(judge));
        ranking.sort_by_key(|it| std::cmp::Reverse((it.is_slow, it.delayed_others)));
        ranking
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The slow ones of `ranks`, each of which keeps others waiting for 10 to 20 % of a period, and `extra` more.
    fn slow(seed: u64, ranks: usize, extra: impl Fn(usize, usize) -> f32) -> Vec<usize> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut delays = Delays::default();
        for rank in 0..ranks {
            let shares = Vec::from_iter((0..PERIODS).map(|period| 0.1 + 0.1 * random.f32() + extra(rank, period)));
            delays.add(rank, Duration::from_secs_f32(shares.iter().sum()), &shares);
        }
        delays.ranking().iter().take_while(|it| it.is_slow).map(|it| it.rank).collect()
    }

    #[test]
    fn steady_delays_are_named_and_neither_chance_nor_one_long_delay_is() {
        for ranks in [2, 8, 64] {
            let count = |wanted: &[usize], extra: &dyn Fn(usize, usize) -> f32| {
                (0..100).filter(|&seed| slow(seed, ranks, extra) == wanted).count()
            };
            let least = if ranks == 2 { 80 } else { 90 };
            assert!(count(&[], &|_, _| 0.0) >= least, "{ranks}");
            assert!(count(&[1], &|rank, _| if rank == 1 { 0.12 } else { 0.0 }) >= 95, "{ranks}");
            assert!(count(&[], &|rank, period| if (rank, period) == (1, 3) { 0.8 } else { 0.0 }) >= least, "{ranks}");
        }
    }
}
