//! Carries the ticket through PMI-1, which MPICH's `mpiexec` (Hydra) and `srun --mpi=pmi2` speak.
//!
//! PMI's keys become visible only at a barrier, which cannot say who is missing and cannot be left. Published names
//! need none, so the ticket travels as one. Flux has no names, and so there it is a key.
//!
//! A launcher gives each rank one connection, and an MPI in the process uses the same. Whichever comes first opens
//! it; if there is an MPI, that one closes it.

mod client;
mod finalize_at_exit;
mod mpi;
mod relay;
mod socket;

use std::sync::OnceLock;
use std::time::Duration;

use client::{Client, Lookup};

use crate::channel::Channel;
use crate::deadline::Deadline;
use crate::error::{Error, Result};

/// How long the launcher may take to tell a rank its place. It runs on the same host and waits for nobody.
const PLACE_TIMEOUT: Duration = Duration::from_secs(30);

const PMI_2_REMEDY: &str = "the MPI in this process speaks PMI-2, so Tutti cannot share its connection to Slurm: \
    use srun --mpi=pmix, or set TUTTI_RENDEZVOUS (a host:port of rank 0) and TUTTI_SECRET on every rank";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Server {
    /// `PMI_FD`, which serves until its one `finalize`.
    Inherited { descriptor: i32, slurm: bool },
    /// `PMI_PORT`, to which the process has a connection once [`place`] has returned.
    Port { address: String },
}

/// Asks for the rank and the size, the first time.
pub fn place(address: &str, id: u32) -> Result<(u32, u32)> {
    static PLACE: OnceLock<Result<(u32, u32)>> = OnceLock::new();
    let address = address.to_owned();
    let deadline = Deadline::after(PLACE_TIMEOUT);
    let ask =
        move || introduce(&address, id, deadline).map_err(|error| error.within(format_args!("PMI_PORT {address}")));
    PLACE.get_or_init(|| deadline.bound(ask)).clone()
}

/// A connection made here stays open until the exit: Hydra mistakes a new connection for a closed one that had the
/// same descriptor, and so for another rank.
fn introduce(address: &str, id: u32, deadline: Deadline) -> Result<(u32, u32)> {
    // Hydra answers a rank's barriers on its newest connection, so a second one would cut an MPI off.
    if let Some(socket) = socket::connected_to(address)? {
        return Client(Channel { socket, deadline }).introduce(id);
    }
    let mut client = Client(Channel::connect(address, deadline)?);
    finalize_at_exit::arrange(client.0.socket.try_clone()?)?;
    let place = client.introduce(id)?;
    client.init().map(|()| place)
}

pub fn share(server: &Server, ticket: Option<Vec<u8>>, size: u32, deadline: Deadline) -> Result<Vec<u8>> {
    let exchange = || {
        let mut client = server.client(deadline.with_grace())?;
        let job = client.job_name()?;
        let name = format!("tutti-{job}");
        match ticket {
            Some(ticket) if client.publish(&name, &ticket)? => Ok(ticket),
            Some(ticket) => client.exchange_at_barrier(&job, Some(ticket)),
            None => deadline.await_ticket(size, || match client.look_up(&name)? {
                Lookup::Found(ticket) => Ok(Some(ticket)),
                Lookup::Absent => Ok(None),
                Lookup::Unsupported => client.exchange_at_barrier(&job, None).map(Some),
            }),
        }
    };
    exchange().map_err(|error| match server {
        Server::Inherited { descriptor, .. } => error.within(format_args!("PMI_FD {descriptor}")),
        Server::Port { address } => error.within(format_args!("PMI_PORT {address}")),
    })
}

impl Server {
    fn client(&self, deadline: Deadline) -> Result<Client> {
        match self {
            Self::Inherited { descriptor, slurm } => borrow(*descriptor, *slurm, deadline),
            Self::Port { address } => match socket::connected_to(address)? {
                Some(socket) => Ok(Client(Channel { socket, deadline })),
                None => Err(Error::new("the connection has been closed: start Tutti before MPI ends")),
            },
        }
    }
}

fn borrow(descriptor: i32, slurm: bool, deadline: Deadline) -> Result<Client> {
    let mut client = Client(Channel { socket: socket::inherited(descriptor)?, deadline });
    if mpi::has_started() {
        return if slurm && mpi::uses_pmi_2() { Err(Error::new(PMI_2_REMEDY)) } else { Ok(client) };
    }
    finalize_at_exit::arrange(client.0.socket.try_clone()?)?;
    client.init().map_err(|error| match error.is_timeout() {
        true => error,
        false => error.within("the socket serves one program, and an earlier one of this rank may have used it"),
    })?;
    if slurm {
        relay::interpose(descriptor, client.0.socket.try_clone()?)?;
    }
    Ok(client)
}
