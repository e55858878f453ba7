//! A link to a rank on another host, with what the communicator knows of its health.

use std::io;
use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_sys::clock::Stopwatch;
use tutti_transport::net_link::{NetLink, PeerHealth};

use super::frames::Decoded;
use crate::diagnose::LinkError;
use crate::group::Group;
use crate::remote::RemoteMembers;

/// A peer that has not acknowledged for this long may have died unnoticed, so the failure detector asks it.
const ASKING_FROM: Duration = Duration::from_millis(100);

/// This rank's end of a link.
pub struct Link {
    pub peer: Rank,
    pub net_link: NetLink,
    /// Present once a compressed frame has come.
    pub decoded: Option<Box<Decoded>>,
    /// Why nothing more can come or go. Whose fault that is may take a moment to learn.
    pub link_error: Option<LinkError>,
    /// Since when this rank has waited for the peer's last acknowledgement.
    lingering_since: Option<Instant>,
    /// It runs from the first dial that has failed.
    dialling: Option<Box<Stopwatch>>,
}

impl Link {
    pub fn open(remote: &RemoteMembers, peer: Rank, channel: usize) -> Self {
        Self {
            peer,
            net_link: NetLink::open(&remote.peers, peer, channel),
            decoded: None,
            link_error: None,
            lingering_since: None,
            dialling: None,
        }
    }

    /// The decoded bytes that have not been read.
    #[inline]
    pub fn decoded(&self) -> &[u8] {
        self.decoded.as_ref().map_or(&[], |decoded| decoded.unread())
    }

    /// The bytes that have come and not been read: those of a decoded frame, or else the staged ones.
    #[inline]
    pub fn unread(&self) -> &[u8] {
        if self.decoded().is_empty() { self.net_link.staged() } else { self.decoded() }
    }

    /// Marks the first `bytes` of those as read.
    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        match &mut self.decoded {
            Some(decoded) if !decoded.unread().is_empty() => decoded.consume(bytes),
            _ => self.net_link.consume(bytes),
        }
    }

    fn health(&self, remote: &RemoteMembers) -> PeerHealth {
        let (contact, snapshot) = remote.heard(self.peer);
        let is_lost = snapshot.is_some_and(|it| it.exit_reason.is_some() || it.cause.is_some());
        PeerHealth { is_lost, answered: contact.answered }
    }

    /// For a rank that is leaving: whether what was sent has reached the peer's host, or the peer is lost.
    pub fn is_acknowledged(&mut self, remote: &RemoteMembers) -> bool {
        if self.net_link.is_acknowledged() || self.link_error.is_some() {
            return true;
        }
        if self.lingering_since.get_or_insert_with(Instant::now).elapsed() >= ASKING_FROM {
            remote.ask(self.peer);
        }
        self.health(remote).is_lost
    }

    /// Does something that can break the link, or gives the default while it is still connecting and once it is broken.
    #[inline]
    pub fn attempt<T: Default>(
        &mut self,
        remote: &RemoteMembers,
        act: impl FnOnce(&mut NetLink) -> io::Result<T>,
    ) -> T {
        if self.link_error.is_some() {
            return T::default();
        }
        let outcome = match self.net_link.is_connected(&remote.peers) {
            Ok(true) => act(&mut self.net_link),
            Ok(false) => {
                self.consider_giving_up(remote);
                return T::default();
            }
            Err(error) => Err(error),
        };
        outcome.unwrap_or_else(|error| {
            self.link_error = Some(LinkError::new(self.peer, self.net_link.describe(&remote.peers, &error)));
            T::default()
        })
    }

    /// A link dials again through an outage. It gives up if its peer is lost, or shortly before the call would time out
    /// without a cause.
    #[cold]
    fn consider_giving_up(&mut self, remote: &RemoteMembers) {
        let Some(error) = self.net_link.dial_error() else {
            self.dialling = None;
            return;
        };
        let time_limit = remote.job.silence_limit / 8 * 7;
        let is_overdue = self.dialling.get_or_insert_with(|| Box::new(Stopwatch::start())).elapsed() >= time_limit;
        remote.ask(self.peer);
        if is_overdue || self.health(remote).is_lost || remote.has_vanished(self.peer, time_limit) {
            self.link_error = Some(LinkError::new(self.peer, self.net_link.describe(&remote.peers, error)));
        }
    }

    /// Ensures that a rank that sleeps on this link is woken when it can go on, or learns that it never will.
    pub fn watch_blocked(&self, group: &Group) -> io::Result<()> {
        let remote = group.remote();
        let is_in_doubt = self.net_link.watch_blocked(&group.origin.process_context.control, || self.health(remote))?;
        if is_in_doubt {
            remote.ask(self.peer);
        }
        Ok(())
    }
}
