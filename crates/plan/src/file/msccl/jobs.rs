//! Lists the values that must be kept in memory, and what each is made from.
//!
//! MSCCL reduces two chunks at a time, and each rank may do so in an order of its own. Here a chain of reductions
//! becomes one fold, whose sources are sorted by rank. All ranks then get the same bits.

use std::collections::BTreeSet;

use super::dataflow::Dataflow;
use super::values::{Origin, Value, ValueId};

/// Which reductions become part of the one that uses their result, if nothing else uses that.
#[derive(Clone, Copy)]
pub(super) enum Fusion {
    /// Those that can run at the same time, so that no message is stored only to be added later.
    SameLevel,
    /// All, for ranks that get the same terms at different times.
    Whole,
    /// None, for ranks that use the same grouping but keep different subtotals.
    None,
}

/// When a job runs. It uses only what earlier stages have stored.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stage {
    level: u32,
    /// How many jobs of its level come before it in a chain.
    depth: u32,
}

impl Stage {
    /// When the first messages are sent.
    pub const FIRST: Self = Self { level: 1, depth: 0 };
    /// After all jobs.
    pub const LAST: Self = Self { level: u32::MAX, depth: 0 };
}

/// Receives or folds one chunk, and stores it.
pub(super) struct Job {
    pub stage: Stage,
    pub result: ValueId,
    /// Values in memory. One of another rank is sent by that rank in this stage.
    pub sources: Vec<ValueId>,
}

/// Who needs a value.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Users {
    None,
    One(ValueId),
    /// Several values, or an output.
    Several,
}

/// The jobs that the outputs need, in the order of their stages.
pub(super) fn list(dataflow: &Dataflow, fusion: Fusion) -> Vec<Job> {
    let values = &dataflow.values[..];
    let users = users(dataflow);
    let folding_user = |id: ValueId| match users[id] {
        Users::One(user) if matches!(values[user].origin, Origin::Fold(..)) => Some(user),
        _ => None,
    };
    let is_fused = |id: ValueId| match (values[id].origin, folding_user(id), fusion) {
        (Origin::Fold(..), Some(user), Fusion::SameLevel) => values[user].level == values[id].level,
        (Origin::Fold(..), Some(_), Fusion::Whole) => true,
        _ => false,
    };

    // From the last value back, so that a fold claims its messages before they get jobs of their own.
    let mut is_claimed = vec![false; values.len()];
    let mut jobs = Vec::new();
    for (result, value) in values.iter().enumerate().rev() {
        if users[result] == Users::None || is_claimed[result] || is_fused(result) {
            continue;
        }
        let sources = match value.origin {
            Origin::Input => continue,
            Origin::Received(sent) => vec![sent],
            Origin::Fold(..) => {
                let mut sources = terms(values, result, is_fused);
                let mut senders = BTreeSet::new();
                for source in &mut sources {
                    if let Origin::Received(sent) = values[*source].origin
                        && folding_user(*source).is_some()
                        && values[*source].level == value.level
                        && senders.insert(values[sent].rank)
                    {
                        is_claimed[*source] = true;
                        *source = sent;
                    }
                }
                sources
            }
        };
        jobs.push(Job { stage: Stage { level: value.level, depth: 0 }, result, sources });
    }
    jobs.reverse();
    set_depths(&mut jobs, values.len());
    jobs.sort_by_key(|job| job.stage);
    jobs
}

fn users(dataflow: &Dataflow) -> Vec<Users> {
    let mut users = vec![Users::None; dataflow.values.len()];
    dataflow.outputs.iter().for_each(|&(id, _)| users[id] = Users::Several);
    for (id, value) in dataflow.values.iter().enumerate().rev() {
        let sources = match value.origin {
            _ if users[id] == Users::None => continue,
            Origin::Input => continue,
            Origin::Received(sent) => [Some(sent), None],
            Origin::Fold(one, other) => [Some(one), Some(other)],
        };
        for source in sources.into_iter().flatten() {
            users[source] = if users[source] == Users::None { Users::One(id) } else { Users::Several };
        }
    }
    users
}

/// What a reduction and those fused into it add up, in the order of the ranks.
fn terms(values: &[Value], fold: ValueId, is_fused: impl Fn(ValueId) -> bool) -> Vec<ValueId> {
    let mut terms = Vec::new();
    let mut open = vec![fold];
    while let Some(id) = open.pop() {
        match values[id].origin {
            Origin::Fold(one, other) if id == fold || is_fused(id) => open.extend([one, other]),
            _ => terms.push(id),
        }
    }
    terms.sort_by_key(|&term| values[term].lowest);
    terms
}

/// `jobs` are in the order of their results.
fn set_depths(jobs: &mut [Job], value_count: usize) {
    let mut stages = vec![Stage::default(); value_count];
    for job in jobs {
        let following = |&source: &ValueId| Stage { depth: stages[source].depth + 1, ..stages[source] };
        job.stage = job.sources.iter().map(following).fold(job.stage, Stage::max);
        stages[job.result] = job.stage;
    }
}
