//! `tutti status`.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tutti_runtime::inspect::{self, Activity, Process, Rank};
use tutti_runtime::list;

use crate::{Result, output};

/// Show what each rank of your jobs on this host is calling, and whom it waits for
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tutti status
  watch tutti status
  tutti status --json")]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The ranks of one communicator that are on this host, in order.
type Members<'a> = BTreeMap<u32, (&'a Process, &'a Rank)>;

pub fn main(arguments: &Arguments) -> Result<()> {
    let processes = inspect::processes()?;
    // By job, and in each the first communicator first.
    let mut communicators = BTreeMap::<_, Members<'_>>::new();
    for process in &processes {
        if process.ranks.is_none() {
            output::tell(format_args!("process {} runs another version of Tutti, and is not shown", process.pid));
        }
        for rank in process.ranks.iter().flatten() {
            let key = (rank.job, rank.communicator != rank.job, rank.communicator);
            communicators.entry(key).or_default().insert(rank.rank, (process, rank));
        }
    }
    if arguments.json {
        return output::print_json(&json!({ "communicators": Vec::from_iter(communicators.values().map(to_json)) }));
    }
    // A program may have thousands that it has not used yet.
    let is_used = |(_, rank): &(&Process, &Rank)| {
        rank.communicator == rank.job || tracks(rank).next().is_some() || rank.error.is_some()
    };
    let tables = Vec::from_iter(communicators.values().filter(|members| members.values().any(is_used)).map(table));
    output::print(&if tables.is_empty() { "you have no job on this host\n".into() } else { tables.join("\n") })
        .map(drop)
}

/// The kinds of memory on which the rank has done anything, with a word for each.
fn tracks(rank: &Rank) -> impl Iterator<Item = (&'static str, &Activity)> {
    [("", &rank.host), ("device: ", &rank.device)]
        .into_iter()
        .filter(|(_, it)| it.call.is_some() || it.waited.is_some())
}

fn state(process: &Process, rank: &Rank) -> &'static str {
    match () {
        () if process.is_stopped => "stopped",
        () if rank.is_shrinking => "shrinking",
        () if rank.error.is_some() => "failed",
        () if tracks(rank).any(|(_, it)| it.waited.is_some()) => "waiting",
        () if tracks(rank).any(|(_, it)| it.is_running) => "calling",
        () => "outside",
    }
}

/// The ranks that are waited for, and are not seen to wait themselves.
fn laggards(members: &Members<'_>) -> Vec<u32> {
    let awaited = members.values().flat_map(|(_, rank)| tracks(rank)).flat_map(|(_, it)| &it.awaited);
    let is_laggard = |peer: &u32| members.get(peer).is_none_or(|(process, rank)| state(process, rank) != "waiting");
    awaited
        .filter_map(|&(peer, _)| peer)
        .filter(is_laggard)
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect()
}

/// Text from another process, with nothing in it that a terminal would obey.
fn plain(text: &str) -> String {
    text.chars().map(|it| if it.is_control() { it.escape_default().to_string() } else { it.into() }).collect()
}

fn describe(activity: &Activity) -> String {
    let when = if activity.is_running { "in" } else { "after" };
    let call = activity.call.as_ref().map(|(number, call)| format!("{when} {call}, number {number}"));
    let awaited = list(activity.awaited.iter().map(|(_, words)| words.clone()));
    let wait = activity.waited.map(|waited| format!("has waited {:.1} s for {awaited}", waited.as_secs_f64()));
    Vec::from_iter(call.into_iter().chain(wait)).join("; ")
}

fn table(members: &Members<'_>) -> String {
    let Some((_, first)) = members.values().next() else { return String::new() };
    let job = first.job >> 32;
    let name = first.communicator >> 32;
    let part = if first.communicator == first.job { String::new() } else { format!(", communicator {name:08x}") };
    let mut text = format!("job {job:08x}{part}: {} of {} ranks are here\n", members.len(), first.size);
    let mut rows = Vec::new();
    for (number, (process, rank)) in members {
        let doings = tracks(rank).map(|(memory, activity)| format!("{memory}{}", describe(activity)));
        let doings = Vec::from_iter(doings.chain(rank.error.as_deref().map(plain)));
        let doings = if doings.is_empty() { "none yet".into() } else { doings.join("; ") };
        let state = state(process, rank).to_string();
        rows.push([number.to_string(), process.pid.to_string(), plain(&process.name), state, doings]);
    }
    text += &tutti_sys::text::table(&["rank", "pid", "<program", "<state", "<call"], rows);
    let place = |rank| format!("rank {rank}{}", if members.contains_key(rank) { "" } else { " (not here)" });
    match laggards(members) {
        laggards if laggards.is_empty() => text,
        laggards => text + &format!("held up by {}\n", list(laggards.iter().map(place))),
    }
}

fn to_json(members: &Members<'_>) -> Value {
    let activity = |it: &Activity| {
        json!({
            "call": it.call.as_ref().map(|(_, call)| call),
            "number": it.call.as_ref().map(|(number, _)| number),
            "running": it.is_running,
            "waited_s": it.waited.map(|waited| waited.as_secs_f64()),
            "waits_for": Vec::from_iter(it.awaited.iter().map(|(peer, _)| peer)),
        })
    };
    let ranks = members.values().map(|(process, rank)| {
        json!({
            "rank": rank.rank,
            "pid": process.pid,
            "program": process.name,
            "state": state(process, rank),
            "error": rank.error,
            "host": activity(&rank.host),
            "device": activity(&rank.device),
        })
    });
    let first = members.values().next().map(|(_, rank)| rank);
    json!({
        "job": first.map(|it| format!("{:08x}", it.job >> 32)),
        "communicator": first.map(|it| format!("{:08x}", it.communicator >> 32)),
        "size": first.map(|it| it.size),
        "ranks": Vec::from_iter(ranks),
        "held_up_by": laggards(members),
    })
}
