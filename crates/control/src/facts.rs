//! What a rank knows about the other ranks of its job: who has gone for certain, and who is suspected.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use tutti_sys::rank::WorldRank;

use crate::decision::{Decision, Vote};

/// The most suspicions that are kept for one epoch. In a partition every rank has some, and a few are enough to fail
/// the job's communicator.
const MOST_SUSPICIONS: usize = 64;

/// How a rank has gone, for certain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// It said goodbye.
    Left,
    /// Its process ended without that.
    Died,
}

/// What has become of a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is gone for certain.
    Gone(Exit),
    /// A guess: its host has not answered for as long as the timeout.
    Silent,
    /// A guess: connections to it have been refused for as long as the timeout.
    Vanished,
}

impl fmt::Display for Fate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Gone(Exit::Left) => "has left the communicator, but is still needed",
            Self::Gone(Exit::Died) => "has died",
            Self::Silent => "is on a host that has gone silent",
            Self::Vanished => "refuses connections, and may have left or died",
        })
    }
}

/// The proof that a rank has gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Departure {
    pub rank: WorldRank,
    pub exit: Exit,
    /// All votes of the rank's that anybody can have counted.
    pub votes: Vec<Recorded>,
}

/// A vote, with the communicator in which it was cast.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recorded {
    pub context_id: u64,
    pub vote: Vote,
}

impl Recorded {
    pub fn new(context_id: u64, decision: Decision, is_held: bool) -> Self {
        Self { context_id, vote: Vote { decision, is_held } }
    }
}

/// One rank has not reached another for as long as the timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspicion {
    pub rank: WorldRank,
    pub witness: WorldRank,
    /// How many shrinks lay behind the witness's newest communicator. A later shrink has checked its members afresh, so
    /// the suspicion says nothing about the communicator that it made.
    pub epoch: u32,
}

/// What is passed on to the whole job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum News {
    Death(Departure),
    Suspicion(Suspicion),
}

/// One rank's knowledge. It only grows.
#[derive(Default)]
pub struct Facts {
    departures: BTreeMap<WorldRank, Departure>,
    suspicions: Vec<Suspicion>,
    /// In the order heard.
    pub news: Vec<News>,
}

impl Facts {
    pub fn departure(&self, rank: WorldRank) -> Option<&Departure> {
        self.departures.get(&rank)
    }

    pub fn departures(&self) -> impl ExactSizeIterator<Item = &Departure> {
        self.departures.values()
    }

    pub fn is_gone(&self, rank: WorldRank) -> bool {
        self.departures.contains_key(&rank)
    }

    /// Every rank leaves in the end, so only a death is news for the whole job.
    pub fn record_departure(&mut self, departure: Departure) {
        if self.is_gone(departure.rank) {
            return;
        }
        if departure.exit == Exit::Died {
            self.news.push(News::Death(departure.clone()));
        }
        self.departures.insert(departure.rank, departure);
    }

    /// `is_own` is for one that this rank has come to itself.
    pub fn record_suspicion(&mut self, suspicion: Suspicion, is_own: bool) {
        let of_epoch = || self.suspicions.iter().filter(|known| known.epoch == suspicion.epoch);
        let is_known = of_epoch().any(|known| known.rank == suspicion.rank && (!is_own || *known == suspicion));
        if !is_known && (is_own || of_epoch().count() < MOST_SUSPICIONS) {
            self.suspicions.push(suspicion);
            self.news.push(News::Suspicion(suspicion));
        }
    }

    /// The ranks that `own` takes to be silent, in a communicator of `epoch`.
    pub fn suspects(&self, own: WorldRank, epoch: u32) -> impl Iterator<Item = WorldRank> {
        let current = move || self.suspicions.iter().filter(move |it| it.epoch >= epoch && it.rank != own);
        // A rank that is cut off suspects everybody, and says so when it is back.
        let is_credible = move |it: &&Suspicion| it.witness == own || current().all(|other| other.rank != it.witness);
        current().filter(is_credible).map(|suspicion| suspicion.rank)
    }
}
