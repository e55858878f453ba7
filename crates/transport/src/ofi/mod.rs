//! Links through libfabric.
//!
//! The `endpoints` setting gives a rank one or more [`Worker`]s, which its communicators share. A worker has one
//! libfabric endpoint on each rail.
//!
//! A link is a `connection` of numbered packets, with its own flow control. Packets are in memory that the library has
//! registered, so the provider never touches a caller's buffer for them. A communicator can therefore fail while its
//! worker goes on.
//!
//! Long copies go `direct` between the callers' buffers. They use libfabric endpoints that belong to one communicator
//! and close with it.

pub mod choice;
mod connection;
mod deferred_close;
mod demultiplexer;
mod direct;
pub(crate) mod link;
mod packet;
mod packet_io;
mod passage;
mod pool;
mod stall;
mod worker;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tutti_sys::rank::WorldRank;

use demultiplexer::Demultiplexer;
use packet_io::PacketIo;
use tutti_ofi::Endpoint;
use tutti_settings::Settings;
use tutti_sys::error::Result;
pub use worker::Worker;

use crate::connect::address::AddressTable;
use crate::shm::process::Process;

/// How soon a probe is sent again. Neither it nor its answer is on a connection, so either may be dropped.
const REPROBING: Duration = Duration::from_secs(1);

/// A rank's libfabric workers.
pub struct Fabric {
    /// As many as the `endpoints` setting asks for.
    pub workers: Vec<Arc<Worker>>,
    pub rails: usize,
    /// The provider and the NICs.
    pub name: String,
}

impl Fabric {
    /// For the rank at `world_rank` of the job `context_id`, in the process `own`. `ports` holds the libfabric
    /// endpoints, indexed by worker and then by rail. Returns `None` if it is empty.
    pub fn start(
        ports: Vec<Vec<Endpoint>>,
        table: &Arc<AddressTable>,
        (context_id, world_rank): (u64, WorldRank),
        own: &Arc<Process>,
        settings: &Settings,
    ) -> Result<Option<Self>> {
        let Some(first) = ports.first() else { return Ok(None) };
        let rails = first.len();
        let name = choice::name(first.iter().map(Endpoint::offer));
        let worker = |(endpoint, ports)| {
            let packet_io = PacketIo::new(
                ports,
                table.clone(),
                (world_rank, endpoint),
                deferred_close::DeferredClose::of(context_id),
            );
            Worker::start(Demultiplexer::new(packet_io, own.clone(), settings)).map(Arc::new)
        };
        Ok(Some(Self { workers: ports.into_iter().enumerate().map(worker).collect::<Result<_>>()?, rails, name }))
    }

    /// Fails unless the rank at `world_rank` answers on every rail by `deadline`. It returns early with success once
    /// `is_moot` returns true.
    pub fn probe(&self, world_rank: WorldRank, deadline: Instant, is_moot: impl Fn() -> bool) -> io::Result<()> {
        let worker = &self.workers[0];
        let mut is_over = false;
        while !is_over && Instant::now() < deadline {
            let until = deadline.min(Instant::now() + REPROBING);
            worker.lock().probe(world_rank, until);
            is_over = worker.drive(until, |it| it.unanswered.is_empty() || it.check().is_err() || is_moot());
        }
        worker.lock().check()?;
        if is_over { Ok(()) } else { Err(io::Error::other("there is no answer")) }
    }

    /// Ends the threads, once the last packets have arrived. A process must do so before it exits, since libfabric's
    /// destructors run then.
    pub fn close(&self) {
        self.workers.iter().for_each(|worker| worker.close());
    }
}
