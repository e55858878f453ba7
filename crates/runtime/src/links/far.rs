//! A link to a rank on another host, with what the communicator knows of its health.

use std::io;
use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_transport::net_link::{Carrier, PeerHealth};

use crate::diagnose::Breakage;
use crate::remote::Reach;
use crate::roster::Roster;

/// A peer that has not acknowledged for this long may have gone without a word.
const ASKING_FROM: Duration = Duration::from_millis(100);

/// This rank's end of a link.
pub struct Link {
    pub peer: Rank,
    pub carrier: Carrier,
    /// Why nothing more can come or go. Whose fault that is may take a moment to learn.
    pub breakage: Option<Breakage>,
    /// Since when this rank has waited for the peer's last acknowledgement.
    lingering_since: Option<Instant>,
}

impl Link {
    pub fn open(reach: &Reach, peer: Rank, channel: usize) -> Self {
        Self { peer, carrier: Carrier::open(&reach.peers, peer, channel), breakage: None, lingering_since: None }
    }

    fn health(&self, reach: &Reach) -> PeerHealth {
        let (contact, sketch) = reach.heard(self.peer);
        let is_lost = sketch.is_some_and(|it| it.absence.is_some() || it.cause.is_some());
        PeerHealth { is_lost, answered: contact.answered }
    }

    /// For a rank that is leaving: whether what was sent has reached the peer's host, or the peer is lost.
    pub fn is_acknowledged(&mut self, reach: &Reach) -> bool {
        if self.carrier.is_acknowledged() || self.breakage.is_some() {
            return true;
        }
        if self.lingering_since.get_or_insert_with(Instant::now).elapsed() >= ASKING_FROM {
            reach.ask(self.peer, 0);
        }
        self.health(reach).is_lost
    }

    /// Does something that can break the link, or gives the default while it is still connecting and once it is broken.
    #[inline]
    pub fn attempt<T: Default>(&mut self, reach: &Reach, act: impl FnOnce(&mut Carrier) -> io::Result<T>) -> T {
        if self.breakage.is_some() {
            return T::default();
        }
        let outcome = match self.carrier.is_connected(&reach.peers) {
            Ok(true) => act(&mut self.carrier),
            Ok(false) => return T::default(),
            Err(error) => Err(error),
        };
        outcome.unwrap_or_else(|error| {
            self.breakage = Some(Breakage::new(self.peer, self.carrier.describe(&reach.peers, &error)));
            T::default()
        })
    }

    /// Sees to it that a rank that sleeps on this link is woken when it can go on, or learns that it never will.
    pub fn watch_blocked(&self, roster: &Roster) -> io::Result<()> {
        let reach = roster.reach();
        let is_in_doubt = self.carrier.watch_blocked(&roster.origin.hub.control, || self.health(reach))?;
        if is_in_doubt {
            reach.ask(self.peer, 0);
        }
        Ok(())
    }
}
