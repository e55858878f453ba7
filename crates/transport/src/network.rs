//! A rank's presence on the network, which all communicators of one job share.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tutti_sys::clock::Stopwatch;
use tutti_sys::error::{Context, Error, ErrorKind, Result};
use tutti_sys::poll::readable;

use crate::connect::address::AddressTable;
use crate::connect::connection_manager::purpose;
use crate::connect::handshake::was_dropped;
use crate::connect::handshake_poller::{Event, HandshakePoller};
use crate::connect::listeners::Listeners;
use crate::ofi::Fabric;
use tutti_sys::rank::WorldRank;

/// The pause before a probe is made again.
const PROBING_PAUSE: Duration = Duration::from_millis(50);

/// This rank's listeners, and where everybody else's are.
pub struct Network {
    pub listeners: Arc<Listeners>,
    pub table: Arc<AddressTable>,
    /// If it is present it carries all links, and TCP serves only the failure detector.
    pub fabric: Option<Fabric>,
    /// The time between the keepalives of an idle link.
    pub keepalive: Duration,
}

impl Network {
    /// Ends the threads that move this rank's links.
    pub fn close(&self) {
        if let Some(fabric) = &self.fabric {
            fabric.close();
        }
    }

    /// Makes sure that there are descriptors for the links of a tree or a butterfly, and for the failure detector.
    pub fn check_descriptors(&self) -> Result<()> {
        let wanted = self.listeners.rails.len() * 2 * (self.table.hosts().len().ilog2() as usize + 1) + 12;
        let copies: io::Result<Vec<_>> = (0..wanted).map(|_| self.listeners.sockets[0].1.try_clone()).collect();
        copies.map(drop).to(&format!("open the {wanted} more descriptors that links to other hosts will need"))
    }

    /// Makes sure that `rank` can reach `peer` on every rail, since links are opened only later.
    pub fn probe(&self, rank: WorldRank, peer: WorldRank, time_limit: Duration) -> Result<()> {
        let mut stopwatch = Stopwatch::start();
        for (at, rail) in self.listeners.rails.iter().enumerate() {
            let address = self.table.address(peer, 0, at);
            // Any verdict will do: it takes the key to give one.
            let attempt = |stopwatch: &mut Stopwatch| -> io::Result<()> {
                let mut handshake_poller = HandshakePoller::new()?;
                let purpose = purpose(rank, peer, 0);
                handshake_poller.call(rail.dial(address)?, self.listeners.credentials, purpose, ())?;
                while let Some(wake) = stopwatch.next_wake(time_limit) {
                    readable([&handshake_poller], wake)?;
                    if let Some(Event::Answered((), answer)) = handshake_poller.pump().pop() {
                        return answer.map(drop);
                    }
                }
                Err(io::ErrorKind::TimedOut.into())
            };
            // A network to which there is no route at all is a mistake in the settings rather than an outage.
            let may_pass = |error: &io::Error| was_dropped(error) || error.kind() == io::ErrorKind::HostUnreachable;
            let mut outcome = attempt(&mut stopwatch);
            while outcome.as_ref().is_err_and(may_pass) && stopwatch.elapsed() + PROBING_PAUSE < time_limit {
                std::thread::sleep(PROBING_PAUSE);
                outcome = attempt(&mut stopwatch);
            }
            outcome.map_err(|error| {
                let message = format!(
                    "rank {rank} at {} cannot reach rank {peer} at {address}: {error}; \
                     TUTTI_INTERFACES must name networks that all hosts share, in the same order",
                    rail.ip
                );
                Error::blaming(peer.0, ErrorKind::PeerLost, message)
            })?;
        }
        Ok(())
    }
}
