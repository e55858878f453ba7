//! A seeded random search for constants, so that the same measurements give the same result.

use crate::constants::Owner;
use crate::{Constants, Result};

/// What it costs to be a factor of e from the start, as a share of one measurement's time.
const PULL: f64 = 0.03;

/// Lowers the sum of some losses, plus a pull of each constant's logarithm towards its value in `start`.
///
/// `is_free` says which constants may move. `loss` gives one loss, or none if the owners that moved cannot change it.
pub(super) fn search(
    start: &Constants,
    is_free: impl Fn(Owner, &str) -> bool,
    trials: u32,
    count: usize,
    mut loss: impl FnMut(usize, &Constants, Option<&[Owner]>) -> Result<Option<f64>>,
) -> Result<Constants> {
    let mut best = start.clone();
    let starts = best.knobs().into_iter().enumerate().map(|(at, (owner, (name, _, value)))| (at, owner, name, *value));
    let free: Vec<_> = starts.filter(|&(_, owner, name, _)| is_free(owner, name)).collect();
    let mut losses = (0..count).map(|at| Ok(loss(at, &best, None)?.unwrap_or(0.0))).collect::<Result<Vec<_>>>()?;
    let mut random = fastrand::Rng::with_seed(0);
    for trial in (0..trials).filter(|_| !free.is_empty()) {
        // Constants trade off against each other, so up to three move at once, by steps that shrink as the search ends.
        let mut tried = best.clone();
        let mut moved = Vec::new();
        let mut change = 0.0;
        let mut knobs = tried.knobs();
        let widest = 1.5 * (1.0 - f64::from(trial) / f64::from(trials)) + 0.05;
        for _ in 0..random.u8(1..=3) {
            let (at, owner, _, prior) = free[random.usize(..free.len())];
            let (_, (_, range, value)) = &mut knobs[at];
            // A share cannot stray as far as a time or a size can.
            let pull = if *range.end() <= 2.0 { 4.0 * PULL } else { PULL };
            let pull = |value: f64| pull * (value / prior).ln().powi(2);
            let stepped = **value * (widest * (2.0 * random.f64() - 1.0).powi(3)).exp();
            let rounded = format!("{stepped:.2e}").parse().unwrap_or(stepped).clamp(*range.start(), *range.end());
            change += pull(rounded) - pull(std::mem::replace(*value, rounded));
            moved.push(owner);
        }
        let again = |(at, &known): (usize, &f64)| Ok(loss(at, &tried, Some(&moved))?.unwrap_or(known));
        let next = losses.iter().enumerate().map(again).collect::<Result<Vec<_>>>()?;
        if change + next.iter().sum::<f64>() < losses.iter().sum() {
            best = tried;
            losses = next;
        }
    }
    Ok(best)
}
