//! A rank's status block as a value, which can be kept, shown, or sent to another host.

use std::fmt;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_control::{Exit, Fate};
use tutti_sys::error::{ErrorKind, Report};
use tutti_transport::shm::arena::Arena;
use tutti_transport::shm::member::Member;

use super::awaited::Awaited;
use super::call_log::{CallLog, Side};
use super::status_block::{HasStatusBlock, StatusBlock};
use crate::signature::Signature;

/// How a rank has ceased to be a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitReason {
    /// It destroyed its communicator.
    Left,
    /// Its process ended with success.
    Exited,
    Died,
    /// A guess: its host has stopped answering.
    Silent,
    /// A guess: connections to it are refused.
    Vanished,
}

impl ExitReason {
    /// That of a rank on this host, if it is out.
    pub fn of(member: &Member) -> Option<Self> {
        match member.is_out() {
            false => None,
            true if member.status_block().presence.has_left(member.id) => Some(Self::Left),
            true if member.process.arena.header().is_exiting.load(Ordering::Acquire) != 0 => Some(Self::Exited),
            true => Some(Self::Died),
        }
    }
}

impl From<Fate> for ExitReason {
    fn from(fate: Fate) -> Self {
        match fate {
            Fate::Gone(Exit::Left) => Self::Left,
            Fate::Gone(Exit::Died) => Self::Died,
            Fate::Silent => Self::Silent,
            Fate::Vanished => Self::Vanished,
        }
    }
}

impl fmt::Display for ExitReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Left => Fate::Gone(Exit::Left).fmt(out),
            Self::Exited => out.write_str("has exited, but is still needed"),
            Self::Died => Fate::Gone(Exit::Died).fmt(out),
            Self::Silent => Fate::Silent.fmt(out),
            Self::Vanished => Fate::Vanished.fmt(out),
        }
    }
}

/// A call log. Moments are given by their age.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallLogSnapshot {
    pub begun: u64,
    pub finished: u64,
    pub calls: Vec<(u64, Signature)>,
    pub moved: Option<Duration>,
    pub looked: Option<Duration>,
    pub peer_returned: Option<Duration>,
    pub awaited: Vec<Awaited>,
}

impl CallLogSnapshot {
    pub fn of(call_log: &CallLog) -> Self {
        let finished = call_log.finished();
        let calls = call_log.calls().collect();
        let awaited = call_log.awaited().collect();
        Self {
            begun: call_log.begun(),
            finished,
            calls,
            moved: call_log.moved.age(),
            looked: call_log.looked.age(),
            peer_returned: call_log.peer_returned.age(),
            awaited,
        }
    }

    pub fn call(&self, sequence: u64) -> Option<Signature> {
        self.calls.iter().find(|&&(number, _)| number == sequence).map(|&(_, call)| call)
    }

    /// The latest call and its number, in words.
    pub fn last_call(&self) -> String {
        self.calls.last().map_or("none".into(), |(sequence, call)| format!("{call}, number {sequence}"))
    }

    /// Whether the rank has said within `span` that it is waiting.
    pub fn is_waiting(&self, span: Duration) -> bool {
        self.looked.is_some_and(|age| age < span)
    }
}

/// All that a rank says about itself in one communicator.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StatusSnapshot {
    pub exit_reason: Option<ExitReason>,
    /// Why it has given up, if it has.
    pub cause: Option<Report>,
    logs: [CallLogSnapshot; 2],
    /// The rank may have made more calls before it went.
    pub is_dated: bool,
    /// When its process last waited, in any communicator.
    pub waited: Option<Duration>,
    /// It is ending its links, so their end is no fault of the network.
    pub is_hanging_up: bool,
}

impl StatusSnapshot {
    pub fn of(member: &Member) -> Self {
        // First, so that the rest is the last word of a rank that is absent.
        let exit_reason = ExitReason::of(member);
        Self { exit_reason, ..Self::read(&member.process.arena, member.status_block()) }
    }

    /// That of a status block in `arena`, taking its owner to be present.
    pub fn read(arena: &Arena, status_block: &StatusBlock) -> Self {
        let unsaid = || Report { kind: ErrorKind::System, rank: None, message: "it had no room to say why".into() };
        Self {
            exit_reason: None,
            is_dated: false,
            cause: status_block
                .presence
                .has_failed()
                .then(|| arena.published(status_block.cause.load(Ordering::Acquire)).unwrap_or_else(unsaid)),
            logs: [Side::Host, Side::Device].map(|side| CallLogSnapshot::of(status_block.call_log(side))),
            waited: arena.header().waited.age().filter(|_| arena.header().has_several.load(Ordering::Relaxed) == 0),
            is_hanging_up: status_block.is_hanging_up.load(Ordering::Acquire) != 0,
        }
    }

    /// The same, as it looks when `time` has passed with no further word.
    pub fn after(mut self, time: Duration) -> Self {
        let moments = self.logs.iter_mut().flat_map(|log| [&mut log.moved, &mut log.looked, &mut log.peer_returned]);
        moments.chain([&mut self.waited]).flatten().for_each(|age| *age = age.saturating_add(time));
        self
    }

    /// The same, as the rank's last word.
    pub fn ending_in(self, exit_reason: ExitReason) -> Self {
        Self { exit_reason: Some(exit_reason), ..self }
    }

    /// The same, for a rank that has gone some time later. One that had given up has made no more calls.
    pub fn overtaken_by(self, exit_reason: ExitReason) -> Self {
        Self { is_dated: self.is_dated || self.cause.is_none(), ..self.ending_in(exit_reason) }
    }

    pub fn log(&self, side: Side) -> &CallLogSnapshot {
        &self.logs[side as usize]
    }
}
