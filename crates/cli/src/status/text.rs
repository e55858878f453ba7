//! What `tutti status` prints. Ranks in the same state share a line, so that a job of any size fits a screen.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::time::Duration;

use tutti_runtime::inspect::{Activity, RankReport};
use tutti_runtime::list;
use tutti_sys::text::{plain, table};

use super::Arguments;
use super::job::{Communicator, Job, Member, short_id};
use crate::stragglers::{self, count, place, ranges};

/// How many lines a communicator's ranks get, and how many all of a job's tables do.
const MOST_ROWS: usize = 8;
const MOST_LINES: usize = 18;
/// A shorter wait is a part of any running job.
const LONG_WAIT: Duration = Duration::from_secs(1);

pub fn describe(jobs: &[Job<'_>], arguments: &Arguments) -> String {
    if jobs.is_empty() {
        return "you have no job on this host\n".into();
    }
    Vec::from_iter(jobs.iter().map(|job| describe_job(job, arguments))).join("\n")
}

fn describe_job(job: &Job<'_>, arguments: &Arguments) -> String {
    let hosts = BTreeSet::from_iter(job.processes.values().map(|it| &it.identity.host)).len();
    let mut text =
        format!("job {}: {} on {}\n", short_id(job.id), count(job.processes.len(), "rank"), count(hosts, "host"));
    text += &stragglers::describe(&job.stragglers, |rank| &job.processes[&(rank as u32)].identity);

    let mut notable =
        Vec::from_iter(job.communicators.iter().filter(|it| it.members.values().any(|it| it.rank.is_notable())));
    notable.sort_by_cached_key(|it| std::cmp::Reverse(urgency(it)));
    let mut lines = 0;
    let mut others = Vec::new();
    for communicator in notable {
        let table = describe_communicator(communicator, arguments.all);
        if arguments.all || lines == 0 || (others.is_empty() && lines + table.lines().count() <= MOST_LINES) {
            lines += table.lines().count();
            text += &table;
        } else {
            others.push(title(communicator.any_rank(), communicator.name()));
        }
    }
    if !others.is_empty() {
        let _ = writeln!(text, "--all also shows {}", list(others.into_iter()));
    }
    if arguments.stacks {
        text += &describe_stacks(job);
    }
    text
}

/// The communicators in which the cause of a hang is to be seen come first, and then those that feel it.
fn urgency(communicator: &Communicator<'_>) -> (bool, bool) {
    let members = || communicator.members.values();
    let has_long_wait = members().flat_map(|it| it.activities()).any(|(_, it)| it.waited >= Some(LONG_WAIT));
    let is_cause = |rank| communicator.members.get(rank).is_none_or(|it| it.waits_elsewhere().is_none());
    let has_cause = has_long_wait && communicator.held_up_by().iter().any(is_cause);
    (has_cause, has_long_wait || members().any(|it| it.rank.error.is_some()))
}

fn title(rank: &RankReport, name: Option<&str>) -> String {
    match name {
        Some(name) => format!("\"{}\"", plain(name)),
        None if rank.communicator == rank.job => "world".into(),
        None => short_id(rank.communicator),
    }
}

fn describe_communicator(communicator: &Communicator<'_>, shows_all: bool) -> String {
    let size = communicator.any_rank().size;
    let mut text =
        format!("group {}: {}", title(communicator.any_rank(), communicator.name()), count(size as usize, "rank"));
    if communicator.members.len() < size as usize {
        let missing = ranges((0..size).filter(|rank| !communicator.members.contains_key(rank)));
        let _ = write!(text, "; not seen, since they have left or their host does not answer: {missing}");
    }
    text.push('\n');

    let late = communicator.held_up_by();
    let mut folded = BTreeMap::<_, Vec<Member<'_>>>::new();
    for &member in communicator.members.values() {
        let calls = Vec::from_iter(
            member.activities().map(|(memory, it)| (memory, it.is_running, it.call.as_ref().map(|it| &it.1))),
        );
        let alone = shows_all.then_some(member.rank.rank);
        folded.entry((alone, member.state(), calls, &member.rank.error)).or_default().push(member);
    }
    let mut rows = Vec::from_iter(folded.into_values());
    // If there are too many, those stay that hold others up or are out of order.
    let is_usual =
        |it: &Member<'_>| late.binary_search(&it.rank.rank).is_err() && !matches!(it.state(), "dead" | "stopped");
    rows.sort_by_cached_key(|row| (row.iter().all(is_usual), std::cmp::Reverse(row.len())));
    let hidden: usize =
        rows.drain(rows.len().min(if shows_all { usize::MAX } else { MOST_ROWS })..).map(|row| row.len()).sum();
    rows.sort_by_key(|row| row[0].rank.rank);
    text +=
        &table(&["<ranks", "<host", "pid", "<program", "<state", "<call"], rows.iter().map(|row| describe_row(row)));
    if hidden > 0 {
        let _ = writeln!(text, "and {} in other states", count(hidden, "rank"));
    }
    if !late.is_empty() {
        let shown = late.iter().take(3).map(|&rank| describe_late(rank, communicator.members.get(&rank).copied()));
        let rest = (late.len() > 3).then(|| format!("{} more", late.len() - 3));
        let _ = writeln!(text, "held up by {}", list(Vec::from_iter(shown.chain(rest)).into_iter()));
    }
    text
}

fn describe_late(rank: u32, member: Option<Member<'_>>) -> String {
    let Some(member) = member else { return format!("rank {rank} (not seen)") };
    let job_rank = member.rank.job_rank;
    let in_job = if job_rank == rank { String::new() } else { format!("rank {job_rank} of the job, ") };
    let elsewhere =
        member.waits_elsewhere().map(|other| format!(", which waits in {}", title(other, other.name.as_deref())));
    format!("rank {rank} ({in_job}{}{})", place(&member.process.identity), elsewhere.unwrap_or_default())
}

/// The value that all have, or else how many different `things` there are.
fn common(values: impl Iterator<Item = String>, things: &str) -> String {
    let mut values = BTreeSet::from_iter(values);
    if values.len() == 1 { values.pop_first().unwrap_or_default() } else { count(values.len(), things) }
}

/// The `members` have the same state, calls and error.
fn describe_row(members: &[Member<'_>]) -> [String; 6] {
    let first = members[0];
    let identities = || members.iter().map(|it| &it.process.identity);
    let calls = first.activities().enumerate().map(|(at, (memory, _))| {
        let activities = Vec::from_iter(members.iter().filter_map(|it| Some(it.activities().nth(at)?.1)));
        format!("{memory}{}", describe_activities(&activities))
    });
    // An error's later lines are frames.
    let error = first.rank.error.as_deref().map(|error| plain(error.split("\nrank ").next().unwrap_or(error)));
    let calls = Vec::from_iter(calls.chain(error));
    let pid = first.process.identity.pid;
    [
        ranges(members.iter().map(|it| it.rank.rank)),
        common(identities().map(|it| plain(&it.host)), "host"),
        if members.iter().all(|it| it.process.id == first.process.id) { pid.to_string() } else { "-".into() },
        common(identities().map(|it| plain(&it.program)), "program"),
        first.state().into(),
        if calls.is_empty() { "none yet".into() } else { calls.join("; ") },
    ]
}

fn describe_activities(activities: &[&Activity]) -> String {
    let first = activities[0];
    let numbers = BTreeSet::from_iter(activities.iter().filter_map(|it| Some(it.call.as_ref()?.0)));
    let call = first.call.as_ref().zip(numbers.first().zip(numbers.last())).map(|((_, call), (least, most))| {
        let numbers = if least == most { format!("number {least}") } else { format!("numbers {least} to {most}") };
        format!("{} {call}, {numbers}", if first.is_running { "in" } else { "after" })
    });
    let wait = activities.iter().filter_map(|it| it.waited).max().map(|waited| {
        let awaited = BTreeSet::from_iter(activities.iter().flat_map(|it| &it.awaited));
        let peers = BTreeSet::from_iter(awaited.iter().filter_map(|(peer, _)| *peer));
        let awaited = if awaited.len() > 2 && peers.len() > 1 {
            format!("ranks {}", ranges(peers.into_iter()))
        } else {
            list(awaited.into_iter().map(|(_, words)| words.clone()))
        };
        format!(
            "{} {:.1} s for {awaited}",
            if activities.len() == 1 { "has waited" } else { "have waited" },
            waited.as_secs_f64()
        )
    });
    Vec::from_iter(call.into_iter().chain(wait)).join("; ")
}

/// Ranks with the same stacks are shown once, and the rarest stacks last, where they stay on the screen.
fn describe_stacks(job: &Job<'_>) -> String {
    let mut folded = BTreeMap::<&str, Vec<u32>>::new();
    for (&rank, process) in &job.processes {
        let lack = match () {
            () if !process.identity.has_stacks => "no stacks, since it is not a Python program",
            () if process.is_stopped || process.has_died => "no stacks, since it is not running",
            () => "no stacks have come",
        };
        folded.entry(process.stacks.as_deref().unwrap_or(lack)).or_default().push(rank);
    }
    let mut folded = Vec::from_iter(folded);
    folded.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
    let mut text = String::new();
    for (stacks, ranks) in folded {
        let _ = writeln!(text, "{} {}:", if ranks.len() == 1 { "rank" } else { "ranks" }, ranges(ranks.into_iter()));
        text.extend(stacks.lines().map(|line| format!("  {}\n", plain(line))));
    }
    text
}
