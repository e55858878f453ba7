//! How one communicator reaches its members on other hosts, and hears of them.

use std::net::SocketAddr;
use std::sync::Arc;

use tutti_plan::Rank;
use tutti_sys::thread::unpoisoned;

use super::fabric::Station;
use super::grapevine::{Contact, Seating};
use super::network::Network;
use super::switchboard::{Inbox, Line};
use crate::sketch::Sketch;

/// Dropping it turns their calls away.
pub struct Reach {
    pub network: Arc<Network>,
    pub inbox: Arc<Inbox>,
    endpoint: usize,
    seating: Seating,
}

impl Reach {
    pub(super) fn new(network: Arc<Network>, inbox: Arc<Inbox>, endpoint: usize) -> Self {
        Self { network, inbox, endpoint, seating: Seating::default() }
    }

    /// `places` has each member's rank in the job, or nothing if that is its rank here.
    pub fn seat(&mut self, size: u32, places: Arc<[Rank]>) {
        self.seating = Seating { size, places };
        self.network.grapevine.with(|known| known.seat(self.inbox.tag, self.seating.clone()));
    }

    /// How many rails its links have.
    pub fn rails(&self) -> usize {
        self.network.fabric.as_ref().map_or(self.network.listeners.rails.len(), |fabric| fabric.rails)
    }

    /// Where its links are, if they go through libfabric.
    pub fn station(&self) -> Option<&Arc<Station>> {
        Some(&self.network.fabric.as_ref()?.stations[self.endpoint])
    }

    pub fn place(&self, rank: Rank) -> Rank {
        self.seating.place(rank)
    }

    pub fn address(&self, peer: Rank, rail: usize) -> SocketAddr {
        self.network.table.address(self.place(peer), self.endpoint, rail)
    }

    /// Sees to it that the socket of `line` comes to the inbox.
    pub fn connect(&self, own_rank: Rank, line: Line) {
        let (listeners, rail) = (&self.network.listeners, line.rail as usize);
        let dial = || listeners.rails[rail].dial(self.address(line.peer, rail));
        listeners.switchboard.connect(&self.inbox, line, listeners.key, own_rank, dial);
    }

    pub fn close(&self) {
        self.network.listeners.switchboard.close(&self.inbox);
        self.station().inspect(|station| station.lock().close(self.inbox.tag));
    }

    /// Trades boards with `peer`, unless that has been tried lately, and since the moment `changed` of
    /// [`tutti_sys::clock::now`]. The answer rings the bell.
    pub fn ask(&self, peer: Rank, changed: u64) {
        self.network.grapevine.with(|known| known.ask(self.inbox.tag, self.place(peer), changed));
    }

    /// The dealings with `peer`, and then what is known of it.
    pub fn heard(&self, peer: Rank) -> (Contact, Option<Sketch>) {
        let (tag, place) = (self.inbox.tag, self.place(peer));
        self.network.grapevine.with(|known| (known.contact(tag, place), known.sketch(tag, place)))
    }

    /// The members of which anything has been heard, those with bad news first.
    pub fn all_heard(&self) -> Vec<(Rank, Sketch)> {
        self.network.grapevine.with(|known| {
            let sketch = |place| Some((self.seating.rank(place)?, known.sketch(self.inbox.tag, place)?));
            known.known(self.inbox.tag).into_iter().filter_map(sketch).collect()
        })
    }

    /// Tells all members that this rank has given up, as its board says.
    pub fn raise_alarm(&self) {
        self.station().inspect(|station| station.lock().wire.reinforce());
        self.network.grapevine.with(|known| known.raise(self.inbox.tag));
    }

    /// Stops answering for this rank's board, and says goodbye if it is in no other communicator. That must be done
    /// when the program lets go, since its process may end before the progress thread does too.
    pub fn leave(&self) {
        if self.network.grapevine.with(|known| (known.leave(self.inbox.tag), known.is_retired()).1) {
            self.network.close(true);
        }
    }

    /// Records that a shrink has left `ranks` out.
    pub fn cast_out(&self, ranks: impl Iterator<Item = Rank>) {
        self.network.grapevine.with(|known| known.outcasts.extend(ranks.map(|rank| self.place(rank))));
    }
}

impl Drop for Reach {
    fn drop(&mut self) {
        self.close();
        unpoisoned(self.network.listeners.endpoints[self.endpoint].inboxes.lock()).remove(&self.inbox.tag);
        self.leave();
    }
}
