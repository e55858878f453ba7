//! Links through libfabric.
//!
//! All communicators on one of a rank's endpoints share a [`Station`], which has a port on each rail. A link is a
//! [`line`] of numbered packets in registered memory of the library's own, with credit of its own. Nothing that the
//! provider does with those can touch a caller's buffer, so a communicator can fail and the station go on. Long copies
//! go [`direct`], through ports that belong to one communicator and end with it.

pub mod choice;
mod direct;
mod exchange;
mod kin;
mod line;
pub(crate) mod link;
mod packet;
mod pool;
mod stall;
mod station;
mod wire;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use exchange::Exchange;
pub use station::Station;
use tutti_ofi::Port;
use tutti_plan::Rank;
use tutti_settings::Settings;
use tutti_sys::error::Result;
use wire::Wire;

use crate::connect::address::AddressTable;
use crate::shm::process::Process;

/// How soon a probe is sent again. Neither it nor its answer is on a line, so either may be dropped.
const REPROBING: Duration = Duration::from_secs(1);

/// A rank's presence on the fabric.
pub struct Fabric {
    /// One for each endpoint.
    pub stations: Vec<Arc<Station>>,
    pub rails: usize,
    /// The provider and the NICs.
    pub name: String,
}

impl Fabric {
    /// For the rank at `place` of the job `tag`, in the process `own`. `ports` are by endpoint, then rail;
    /// without any there is no fabric.
    pub fn start(
        ports: Vec<Vec<Port>>,
        table: &Arc<AddressTable>,
        (tag, place): (u64, Rank),
        own: &Arc<Process>,
        settings: &Settings,
    ) -> Result<Option<Self>> {
        let Some(first) = ports.first() else { return Ok(None) };
        let (rails, name) = (first.len(), choice::name(first.iter().map(Port::offer)));
        let station = |(endpoint, ports)| {
            let wire = Wire::new(ports, table.clone(), (place, endpoint), kin::Kin::of(tag));
            Station::start(Exchange::new(wire, own.clone(), settings)).map(Arc::new)
        };
        Ok(Some(Self { stations: ports.into_iter().enumerate().map(station).collect::<Result<_>>()?, rails, name }))
    }

    /// Fails unless the rank at `place` answers on every rail by `deadline`, or it `is_moot` before.
    pub fn probe(&self, place: Rank, deadline: Instant, is_moot: impl Fn() -> bool) -> io::Result<()> {
        let station = &self.stations[0];
        let mut is_over = false;
        while !is_over && Instant::now() < deadline {
            let until = deadline.min(Instant::now() + REPROBING);
            station.lock().probe(place, until);
            is_over = station.drive(until, |it| it.unanswered.is_empty() || it.check().is_err() || is_moot());
        }
        station.lock().check()?;
        is_over.then_some(()).ok_or_else(|| io::Error::other("there is no answer"))
    }

    /// Ends the threads, once the last packets have arrived. A process must do so before it exits, when libfabric
    /// takes itself apart.
    pub fn close(&self) {
        self.stations.iter().for_each(|station| station.close());
    }
}
