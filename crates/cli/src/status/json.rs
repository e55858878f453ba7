//! What `tutti status --json` prints.

use serde_json::{Value, json};
use tutti_runtime::inspect::Activity;

use super::job::{Communicator, Job, Member, short_id};
use crate::stragglers;

pub fn describe(jobs: &[Job<'_>]) -> Value {
    let communicators = jobs.iter().flat_map(|job| &job.communicators).map(communicator);
    json!({ "jobs": Vec::from_iter(jobs.iter().map(job)), "communicators": Vec::from_iter(communicators) })
}

fn job(job: &Job<'_>) -> Value {
    let stacks =
        job.processes.iter().filter_map(|(rank, it)| Some(json!({ "rank": rank, "text": it.stacks.as_ref()? })));
    json!({
        "job": short_id(job.id),
        "stragglers": stragglers::to_json(&job.stragglers, |rank| &job.processes[&(rank as u32)].identity),
        "stacks": Vec::from_iter(stacks),
    })
}

fn communicator(communicator: &Communicator<'_>) -> Value {
    let rank = communicator.any_rank();
    json!({
        "job": short_id(rank.job),
        "communicator": short_id(rank.communicator),
        "name": communicator.name(),
        "size": rank.size,
        "ranks": Vec::from_iter(communicator.members.values().copied().map(member)),
        "held_up_by": communicator.held_up_by(),
    })
}

fn member(member: Member<'_>) -> Value {
    let Member { process, rank } = member;
    json!({
        "rank": rank.rank,
        "job_rank": rank.job_rank,
        "hostname": process.identity.host,
        "pid": process.identity.pid,
        "program": process.identity.program,
        "state": member.state(),
        "error": rank.error,
        "delayed_others_s": rank.delayed_others.as_secs_f64(),
        "host": activity(&rank.host),
        "device": activity(&rank.device),
    })
}

fn activity(activity: &Activity) -> Value {
    json!({
        "call": activity.call.as_ref().map(|(_, call)| call),
        "number": activity.call.as_ref().map(|(number, _)| number),
        "running": activity.is_running,
        "waited_s": activity.waited.map(|waited| waited.as_secs_f64()),
        "waits_for": Vec::from_iter(activity.awaited.iter().map(|(peer, _)| peer)),
    })
}
