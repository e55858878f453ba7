//! All that a process publishes about its ranks, as a value for `tutti status`. Reading it does not disturb the process.

use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_sys::clock::now;
use tutti_transport::shm::arena::Arena;
use tutti_transport::shm::member::Member;

use super::call_log::Side;
use super::process_block::{Identity, ProcessBlock, Request};
use super::snapshot::{ExitReason, StatusSnapshot};
use super::status_block::StatusBlock;

/// A waiting rank renews its word ten times in this span.
const FRESH: Duration = Duration::from_secs(1);

/// A process that has ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessReport {
    /// Tells it from all others, on any host.
    pub id: u64,
    /// Its host, process id and program.
    pub identity: Identity,
    /// Whether a signal or a debugger has stopped it.
    pub is_stopped: bool,
    /// Whether it has died. Its ranks are then as it left them.
    pub has_died: bool,
    /// The stacks of its threads, if they were asked for and have come.
    pub stacks: Option<String>,
    /// One for each of its communicators.
    pub ranks: Vec<RankReport>,
}

/// One rank of one communicator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankReport {
    /// Names the job's first communicator.
    pub job: u64,
    /// The rank's number there.
    pub job_rank: u32,
    /// Names the communicator, on all hosts alike.
    pub communicator: u64,
    /// What the program calls the communicator.
    pub name: Option<String>,
    /// The rank's place there.
    pub rank: u32,
    /// How many ranks there are on all hosts.
    pub size: u32,
    /// Why it has given up, if it has.
    pub error: Option<String>,
    /// Whether it is agreeing with the other survivors on a smaller communicator.
    pub is_shrinking: bool,
    /// Its calls on host memory.
    pub host: Activity,
    /// Its calls on device memory.
    pub device: Activity,
    /// How long in all it has kept others waiting in this communicator. The job's first communicator also has the
    /// delays in those that the rank has left.
    pub delayed_others: Duration,
    /// For what share of each recent period it has kept others waiting in any communicator, the latest first.
    pub recent_shares: Vec<f32>,
}

/// What a rank is doing on one kind of memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Activity {
    /// Its latest collective, with the number.
    pub call: Option<(u64, String)>,
    /// Whether that is under way.
    pub is_running: bool,
    /// For how long nothing has moved, if it is waiting.
    pub waited: Option<Duration>,
    /// The first few things that it waits for: the rank, unless any will do, and the same in words.
    pub awaited: Vec<(Option<u32>, String)>,
}

impl Activity {
    fn read(status_block: &StatusBlock, snapshot: &StatusSnapshot, side: Side) -> Self {
        let log = snapshot.log(side);
        let waited =
            status_block.call_log(side).stalled.age().filter(|_| log.is_waiting(FRESH) && snapshot.cause.is_none());
        Self {
            call: log.calls.last().map(|(number, call)| (*number, call.to_string())),
            is_running: log.begun > log.finished && snapshot.cause.is_none(),
            waited,
            awaited: log.awaited.iter().filter(|_| waited.is_some()).map(|it| (it.peer(), it.to_string())).collect(),
        }
    }

    /// Whether the rank has done anything on this kind of memory.
    pub fn is_used(&self) -> bool {
        self.call.is_some() || self.waited.is_some()
    }
}

impl RankReport {
    /// That of a status block in `arena`, unless nobody has it.
    fn read(arena: &Arena, status_block: &StatusBlock) -> Option<Self> {
        let id = status_block.presence.id.load(Ordering::Acquire);
        let size = status_block.size.load(Ordering::Acquire);
        let snapshot = StatusSnapshot::read(arena, status_block);
        let this = Self {
            job: status_block.job.load(Ordering::Relaxed),
            job_rank: status_block.job_rank.load(Ordering::Relaxed),
            communicator: status_block.context_id.load(Ordering::Relaxed),
            name: status_block.name(arena),
            rank: status_block.rank.load(Ordering::Relaxed),
            size,
            is_shrinking: status_block.shrinking.age().is_some_and(|age| age < FRESH)
                && status_block.ballot(arena).is_calling(),
            host: Activity::read(status_block, &snapshot, Side::Host),
            device: Activity::read(status_block, &snapshot, Side::Device),
            error: snapshot.cause.map(|cause| cause.message),
            delayed_others: status_block.delayed_others_with_inherited(),
            recent_shares: status_block.ledger(arena).recent_shares(now()),
        };
        // Last, in case the status block was reused meanwhile.
        (size != 0 && !status_block.presence.has_left(id)).then_some(this)
    }

    /// Whether there is anything to say of it. A program may have thousands of communicators that it has not used yet.
    pub fn is_notable(&self) -> bool {
        self.communicator == self.job
            || self.name.is_some()
            || self.host.is_used()
            || self.device.is_used()
            || self.error.is_some()
            || !self.delayed_others.is_zero()
    }
}

impl ProcessReport {
    /// That of the owner of `arena`, which this process knows as `pid`. If it is `with_stacks`, the arena must be
    /// writable. The stacks are then asked for, so that a later report has them.
    pub(crate) fn read(arena: &Arena, pid: u32, with_stacks: bool) -> Self {
        let process_block = ProcessBlock::of(arena);
        if with_stacks {
            process_block.request(Request::Stacks);
        }
        let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        let stat = String::from_utf8_lossy(&stat);
        Self {
            id: arena.header().owner.load(Ordering::Relaxed),
            identity: process_block.identity.read(arena).unwrap_or_default(),
            is_stopped: stat.rsplit_once(") ").is_some_and(|(_, state)| state.starts_with(['T', 't'])),
            has_died: false,
            stacks: with_stacks.then(|| process_block.fresh_stacks(arena)).flatten().map(|stacks| stacks.text),
            ranks: arena.status_blocks().filter_map(|status_block| RankReport::read(arena, status_block)).collect(),
        }
    }

    /// Those of the processes of `members`, with their notable ranks.
    pub(crate) fn of_members(members: &[Member], with_stacks: bool) -> Vec<Self> {
        let mut seen = std::collections::HashSet::new();
        let is_new = |member: &&Member| seen.insert(member.process.arena.header().owner.load(Ordering::Relaxed));
        let report = |member: &Member| {
            let has_died = ExitReason::of(member) == Some(ExitReason::Died);
            let mut report = Self::read(&member.process.arena, member.process.pid(), with_stacks);
            report.ranks.retain(RankReport::is_notable);
            (has_died || !member.process.is_gone()).then_some(Self { has_died, ..report })
        };
        members.iter().filter(is_new).filter_map(report).collect()
    }
}
