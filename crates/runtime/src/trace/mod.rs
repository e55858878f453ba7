//! Records a rank's calls for a timeline. In it a rank is a process, and each of its communicators a thread.

mod batch;
mod file;
pub mod summary;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex};

use batch::Batch;
pub use batch::flush_all;
pub use file::prepare;
use rustix::time::ClockId;
use serde_json::{Value, json};
use tutti_settings::Settings;
use tutti_sys::clock::{self, nanoseconds};
use tutti_sys::error::Error;
use tutti_sys::hash::mix;
use tutti_sys::thread::unpoisoned;

use crate::call::Work;
use crate::completion::Completion;
use crate::group::Group;
use crate::health::call_log::Side;
use crate::health::process_block::Identity;
use crate::signature::Signature;

/// Microseconds of Unix time, as in logs. A double holds them to a quarter of one.
fn now() -> f64 {
    nanoseconds(ClockId::Realtime) as f64 / 1e3
}

/// Adds a sample of how long this rank has kept others waiting in `group`. Perfetto draws these as a counter.
pub fn add_delay(path: &Path, group: &Group, identity: &Identity) {
    let status_block = group.status_block();
    let name = group.name();
    let is_first = group.shm.context_id == group.origin.lineage.job;
    if status_block.delayed_others().is_zero() && name.is_none() && !is_first {
        return;
    }
    let event = json!({
        "ph": "C",
        "name": summary::DELAY,
        "id": format!("{:08x}", group.shm.context_id >> 32),
        "ts": now(),
        "pid": group.origin.lineage.rank + 1,
        "args": { "seconds": status_block.delayed_others().as_secs_f64() },
        "job": format!("{:08x}", group.origin.lineage.job >> 32),
        "group": name,
        "host": identity.host,
        "process": identity.pid,
        "recent": group.ledger().recent_shares(clock::now()),
    });
    // The rank's own trace warns if the file cannot be written.
    let _ = file::append(path, &format!("{event},\n"));
}

/// The events of one call log of one rank.
pub struct Trace {
    batch: Arc<Mutex<Batch>>,
    /// The numbers of the timeline's process and thread.
    place: (u32, u32),
    /// Collectives that have not ended, by number. The first is under way.
    collectives: VecDeque<(u64, Signature, Option<Completion>)>,
    /// Sends and receives that have not ended, which may overlap anything.
    messages: Vec<(u64, &'static str, Completion)>,
    /// The numbers of the latest of each.
    counts: [u64; 2],
}

impl Trace {
    /// One for the file that `settings` name, if they name any.
    pub fn new(settings: &Arc<Settings>, group: Option<&Group>, side: Side) -> Option<Self> {
        let batch = Batch::new(settings.trace.as_ref()?.into(), settings.clone());
        let (job, job_rank) = group.map_or((0, 0), |group| (group.origin.lineage.job, group.origin.lineage.rank));
        let alone = || (mix(nanoseconds(ClockId::Realtime), std::process::id().into()), 0, 1);
        let (context_id, rank, size) = group.map_or_else(alone, |group| (group.shm.context_id, group.rank, group.size));
        // Zero means the kernel to Perfetto.
        let place = (job_rank + 1, (mix(mix(context_id, rank.into()), side as u64) >> 34) as u32 | 1 << 30);
        let (collectives, messages, counts) = Default::default();
        let mut this = Self { batch, place, collectives, messages, counts };
        let kind = if context_id == job { "world" } else { "communicator" };
        let memory = if side == Side::Device { ", device" } else { "" };
        let thread = format!("{kind} {:08x}: rank {rank} of {size}{memory}", context_id >> 32);
        this.record("M", "process_name", json!({ "args": { "name": format!("rank {job_rank}") } }));
        let [job, communicator] = [job, context_id].map(|id| format!("{:08x}", id >> 32));
        this.record("M", "thread_name", json!({ "args": { "name": thread }, "job": job, "id": communicator }));
        Some(this)
    }

    fn record(&mut self, phase: &str, name: &str, mut event: Value) {
        (event["ph"], event["name"], event["ts"]) = (phase.into(), name.into(), now().into());
        (event["pid"], event["tid"]) = (self.place.0.into(), self.place.1.into());
        unpoisoned(self.batch.lock()).lines.extend([&event.to_string(), ",\n"]);
    }

    fn record_message(&mut self, phase: &str, number: u64, name: &str, arguments: Value) {
        let id = format!("{:x}.{number}", self.place.1);
        self.record(phase, name, json!({ "cat": "message", "id2": { "local": id }, "args": arguments }));
    }

    fn begin_first(&mut self) {
        if let Some(&(number, call, _)) = self.collectives.front() {
            let call = call.to_string();
            let name = call.split('(').next().unwrap_or_default();
            self.record("B", name, json!({ "args": { "call": call, "number": number } }));
        }
    }

    /// Notes a collective, which begins when those before it have ended.
    fn collective(&mut self, number: u64, call: Signature, done: Option<Completion>) {
        self.counts[0] = number;
        self.collectives.push_back((number, call, done));
        if self.collectives.len() == 1 {
            self.begin_first();
        }
    }

    /// Notes a collective that another engine runs, unless its number is not new.
    pub fn announce(&mut self, number: u64, call: Signature) {
        if number > self.counts[0] {
            self.collective(number, call, None);
        }
    }

    /// Notes work that has been queued.
    pub fn start(&mut self, work: &Work, done: &Completion) {
        let (name, arguments) = match work {
            Work::Collective(call) => {
                let blocks = call.blocks.as_ref().map(|it| it.of_input().iter().map(|block| block.len() as u64).sum());
                let signature = Signature::of(call);
                let call = Signature { count: blocks.unwrap_or(signature.count), ..signature };
                return self.collective(self.counts[0] + 1, call, Some(done.clone()));
            }
            Work::Send(it) => {
                ("send", json!({ "to": it.to, "tag": it.tag, "count": it.count, "type": it.data_type.to_string() }))
            }
            Work::Receive(it) => (
                "receive",
                json!({ "from": it.from, "tag": it.tag, "room": it.count, "type": it.data_type.to_string() }),
            ),
        };
        self.counts[1] += 1;
        self.record_message("b", self.counts[1], name, arguments);
        self.messages.push((self.counts[1], name, done.clone()));
    }

    /// Ends the work that is complete, and the collectives up to number `finished`.
    pub fn settle(&mut self, finished: u64) {
        let is_over = |(number, _, done): &mut (u64, _, Option<Completion>)| {
            *number <= finished || done.as_ref().is_some_and(|done| done.outcome().is_some())
        };
        while self.collectives.pop_front_if(is_over).is_some() {
            self.record("E", "", json!({}));
            self.begin_first();
        }
        let ended = Vec::from_iter(self.messages.extract_if(.., |(.., done)| done.outcome().is_some()));
        for (number, name, done) in ended {
            let arguments = match done.outcome() {
                Some(Err(error)) => json!({ "error": error.to_string() }),
                _ => json!({}),
            };
            self.record_message("e", number, name, arguments);
        }
        unpoisoned(self.batch.lock()).flush_if_due();
    }

    /// Ends all work with `error`.
    pub fn fail(&mut self, error: &Error) {
        self.settle(0);
        let arguments = json!({ "error": error.to_string() });
        if !std::mem::take(&mut self.collectives).is_empty() {
            self.record("E", "", json!({ "args": arguments }));
        }
        std::mem::take(&mut self.messages)
            .into_iter()
            .for_each(|(at, name, _)| self.record_message("e", at, name, arguments.clone()));
        self.record("i", "failure", json!({ "args": arguments }));
        self.flush();
    }

    pub fn flush(&mut self) {
        unpoisoned(self.batch.lock()).flush();
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.flush();
    }
}
