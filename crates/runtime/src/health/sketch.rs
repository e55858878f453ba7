//! A rank's board as a value, which can be kept, shown, or sent to another host.

use std::fmt;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_sys::error::{ErrorKind, Report};
use tutti_transport::shm::arena::Arena;
use tutti_transport::shm::member::Member;

use super::awaited::Awaited;
use super::board::{Board, HasBoard};
use super::track::{Side, Track};
use crate::ballot::Ballot;
use crate::signature::Signature;

/// How a rank has ceased to be a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Absence {
    /// It destroyed its communicator.
    Left,
    /// Its process ended with success.
    Exited,
    Died,
    /// Its host has stopped answering.
    Silent,
    /// Nobody listens where it did.
    Vanished,
}

impl fmt::Display for Absence {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Left => "has left the communicator, but is still needed",
            Self::Exited => "has exited, but is still needed",
            Self::Died => "has died",
            Self::Silent => "is on a host that has gone silent",
            Self::Vanished => "has left or died",
        })
    }
}

/// A track. Moments are given by their age.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trail {
    pub begun: u64,
    pub finished: u64,
    pub calls: Vec<(u64, Signature)>,
    pub moved: Option<Duration>,
    pub looked: Option<Duration>,
    pub awaited: Vec<Awaited>,
}

impl Trail {
    pub fn of(track: &Track) -> Self {
        let (finished, calls, awaited) = (track.finished(), track.calls().collect(), track.awaited().collect());
        Self { begun: track.begun(), finished, calls, moved: track.moved.age(), looked: track.looked.age(), awaited }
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
pub struct Sketch {
    pub absence: Option<Absence>,
    /// Why it has given up, if it has.
    pub cause: Option<Report>,
    trails: [Trail; 2],
    /// The rank may have made more calls before it went.
    pub is_dated: bool,
    /// When its process last waited, in any communicator.
    pub waited: Option<Duration>,
    pub ballot: Option<Ballot>,
    pub shrinking: Option<Duration>,
}

impl Sketch {
    pub fn of(member: &Member) -> Self {
        // First, so that the rest is the last word of a rank that is absent.
        let absence = match member.is_out() {
            false => None,
            true if member.board().presence.has_left(member.id) => Some(Absence::Left),
            true if member.process.arena.header().is_exiting.load(Ordering::Acquire) != 0 => Some(Absence::Exited),
            true => Some(Absence::Died),
        };
        Self { absence, ..Self::read(&member.process.arena, member.board()) }
    }

    /// That of a board in `arena`, taking its owner to be present.
    pub fn read(arena: &Arena, board: &Board) -> Self {
        let unsaid = || Report { kind: ErrorKind::System, rank: None, message: "it had no room to say why".into() };
        Self {
            absence: None,
            is_dated: false,
            cause: board
                .presence
                .has_failed()
                .then(|| arena.published(board.cause.load(Ordering::Acquire)).unwrap_or_else(unsaid)),
            trails: [Side::Host, Side::Device].map(|side| Trail::of(board.track(side))),
            waited: arena.header().waited.age().filter(|_| arena.header().has_several.load(Ordering::Relaxed) == 0),
            ballot: arena.published(board.ballot.load(Ordering::Acquire)),
            shrinking: board.shrinking.age(),
        }
    }

    /// The same, as it looks when `time` has passed with no further word.
    pub fn after(mut self, time: Duration) -> Self {
        let moments = self.trails.iter_mut().flat_map(|trail| [&mut trail.moved, &mut trail.looked]);
        moments
            .chain([&mut self.waited, &mut self.shrinking])
            .flatten()
            .for_each(|age| *age = age.saturating_add(time));
        self
    }

    /// The same, as the rank's last word.
    pub fn ending_in(self, absence: Absence) -> Self {
        Self { absence: Some(absence), ..self }
    }

    /// The same, for a rank that has gone some time later. One that had given up has made no more calls.
    pub fn overtaken_by(self, absence: Absence) -> Self {
        Self { is_dated: self.is_dated || self.cause.is_none(), ..self.ending_in(absence) }
    }

    pub fn trail(&self, side: Side) -> &Trail {
        &self.trails[side as usize]
    }
}
