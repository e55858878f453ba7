//! Says where the ranks that hold up a wait are: on which host, in which process, and at which line.

use std::fmt::Write;

use tutti_plan::Rank;
use tutti_sys::text::plain;

use crate::group::Group;
use crate::health::whereabouts::Whereabouts;

/// For how many ranks that is said. `tutti status --stacks` has the rest.
const MOST_RANKS: usize = 3;

fn whereabouts(group: &Group, rank: Rank, is_logged: bool) -> Option<Whereabouts> {
    match group.member(rank) {
        Some(member) if member.is_out() => None,
        Some(member) => Whereabouts::ask(member, is_logged),
        None => group.remote().ask_whereabouts(rank, is_logged),
    }
}

/// Prepares for [`describe`].
pub fn ask(group: &Group, ranks: &[Rank]) {
    ranks.iter().take(MOST_RANKS).for_each(|&rank| _ = whereabouts(group, rank, false));
}

/// Lines to add to a message. It also has the ranks write their stacks to their own logs.
pub fn describe(group: &Group, ranks: &[Rank]) -> String {
    let mut text = String::new();
    for &rank in ranks.iter().take(MOST_RANKS) {
        let Some(Whereabouts { identity, job_rank, frames }) = whereabouts(group, rank, true) else { continue };
        let in_job = if job_rank == rank { String::new() } else { format!(", which is rank {job_rank} of the job,") };
        let _ = write!(text, "\nrank {rank}{in_job} is process {} on host {}", identity.pid, plain(&identity.host));
        if !frames.is_empty() {
            text += ". Its main thread is here, innermost call first:";
            text.extend(frames.iter().map(|frame| format!("\n  {}", plain(frame))));
        }
    }
    text
}
