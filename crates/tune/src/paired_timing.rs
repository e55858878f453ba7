//! Times several choices for one call in turns, so that whatever else changes on the machine affects them alike.

use tutti_plan::Choice;

use crate::Result;
use crate::stopwatch::{Event, Stopwatch};

/// The nanoseconds of calls that make one sample.
pub const SAMPLE_NS: f64 = 1e6;
/// From this many nanoseconds a call, one sample is steady enough to drop a choice on.
const STEADY_NS: f64 = 8e6;
/// A race ends if nothing beats its first choice after this many samples.
const FAVOURITE_ROUNDS: usize = 3;
/// By how much a choice must be faster to win over an earlier one.
pub const MARGIN: f64 = 1.03;

/// How many samples are taken.
#[derive(Clone, Copy)]
pub struct Effort {
    /// The most samples of a choice.
    rounds: usize,
    /// The nanoseconds after which a choice gets no more.
    allowance: f64,
    /// A choice drops out when its best sample is this many times the leader's time.
    hopeless: f64,
}

impl Effort {
    /// Finds the winner.
    pub const RACE: Self = Self { rounds: 7, allowance: 40e6, hopeless: 1.08 };
    /// Finds every choice's time.
    pub const SURVEY: Self = Self { hopeless: f64::INFINITY, ..Self::RACE };
    /// Finds it well enough to report.
    pub const AUDIT: Self = Self { rounds: 21, allowance: 200e6, hopeless: f64::INFINITY };
}

/// The lower median, since disturbances only ever add time.
fn typical(samples: &[f64]) -> f64 {
    *samples.to_vec().select_nth_unstable_by((samples.len() - 1) / 2, f64::total_cmp).1
}

pub fn least(times: impl IntoIterator<Item = f64>) -> f64 {
    times.into_iter().fold(f64::INFINITY, f64::min)
}

/// The nanoseconds of a call under each choice, of which there is at least one.
pub fn time_in_turns(watch: &mut impl Stopwatch, event: Event, choices: &[Choice], effort: Effort) -> Result<Vec<f64>> {
    let rough = watch.prepare(event, &choices[0])?;
    let mut samples = vec![Vec::new(); choices.len()];
    let mut running: Vec<usize> = (0..choices.len()).collect();
    for round in 0..effort.rounds {
        for &at in &running {
            let expected = if round == 0 { rough } else { typical(&samples[at]) };
            // The first is short, since the choice may be far slower than expected.
            let span = if round == 0 { SAMPLE_NS / 2.0 } else { SAMPLE_NS };
            let time = watch.sample(event, &choices[at], expected, span)?;
            samples[at].push(time);
        }
        let lead = least(samples.iter().map(|own| typical(own)));
        if round > 0 || lead > STEADY_NS {
            let hopeless = if round > 0 { effort.hopeless } else { effort.hopeless.powi(3) };
            running.retain(|&at| least(samples[at].iter().copied()) <= lead * hopeless);
            let times: Vec<_> = samples.iter().map(|own| typical(own)).collect();
            let is_decided = running.len() == 1 || (round + 1 >= FAVOURITE_ROUNDS && winner(&times) == 0);
            if is_decided && effort.hopeless.is_finite() {
                break;
            }
        }
        running.retain(|&at| samples[at].iter().sum::<f64>() < effort.allowance);
        // So that no choice always inherits the caches and the network's credit from the same other.
        running.reverse();
    }
    Ok(samples.iter().map(|own| typical(own)).collect())
}

/// The first of the times that no other clearly beats.
pub fn winner(times: &[f64]) -> usize {
    let lead = least(times.iter().copied());
    times.iter().position(|&time| time <= lead * MARGIN).unwrap_or(0)
}
