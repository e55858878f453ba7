//! Carries the ticket through PMI-1, which MPICH's `mpiexec` (Hydra) and `srun --mpi=pmi2` speak.
//!
//! PMI's keys become visible only at a barrier, which cannot say who is missing and cannot be left. Published names
//! need none, so the ticket travels as one.
//!
//! A launcher gives each rank one connection, and an MPI in the process uses the same. Whichever comes first opens
//! it; if there is an MPI, that one closes it.

mod client;
mod farewell;
mod mpi;
mod relay;
mod socket;

use std::time::Duration;

use client::Client;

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
    /// `PMI_PORT` and `PMI_ID`, where a rank may connect again after `finalize`.
    Port { address: String, id: u32 },
}

/// Asks for the rank and the size.
pub fn place(address: &str, id: u32) -> Result<(u32, u32)> {
    let (address, deadline) = (address.to_owned(), Deadline::after(PLACE_TIMEOUT));
    deadline.bound(move || visit(&address, id, deadline, |_, place| Ok(place)))
}

pub fn share(server: &Server, ticket: Option<Vec<u8>>, size: u32, deadline: Deadline) -> Result<Vec<u8>> {
    let exchange = |client: &mut Client| {
        let name = format!("tutti-{}", client.job_name()?);
        match ticket {
            Some(ticket) => client.publish(&name, &ticket).map(|()| ticket),
            None => deadline.await_ticket(size, || client.look_up(&name)),
        }
    };
    match server {
        Server::Port { address, id } => visit(address, *id, deadline, |client, _| exchange(client)),
        Server::Inherited { descriptor, slurm } => borrow(*descriptor, *slurm, deadline)
            .and_then(|mut client| exchange(&mut client))
            .map_err(|error| error.within(format_args!("PMI_FD {descriptor}"))),
    }
}

fn borrow(descriptor: i32, slurm: bool, deadline: Deadline) -> Result<Client> {
    let mut client = Client(Channel { socket: socket::inherited(descriptor)?, deadline: deadline.with_grace() });
    if mpi::has_started() {
        return if slurm && mpi::uses_pmi_2() { Err(Error::new(PMI_2_REMEDY)) } else { Ok(client) };
    }
    farewell::arrange(client.0.socket.try_clone()?)?;
    client.init().map_err(|error| match error.is_timeout() {
        true => error,
        false => error.within("the socket serves one program, and an earlier one of this rank may have used it"),
    })?;
    if slurm {
        relay::interpose(descriptor, client.0.socket.try_clone()?)?;
    }
    Ok(client)
}

/// Runs `work` on a connection to `PMI_PORT`, and leaves things as they were.
fn visit<T>(
    address: &str,
    id: u32,
    deadline: Deadline,
    work: impl FnOnce(&mut Client, (u32, u32)) -> Result<T>,
) -> Result<T> {
    let deadline = deadline.with_grace();
    let visit = || {
        // Hydra answers a rank's barriers on its newest connection, so a second one would cut an MPI off.
        if let Some(socket) = socket::connected_to(address)? {
            let mut client = Client(Channel { socket, deadline });
            return client.introduce(id).and_then(|place| work(&mut client, place));
        }
        let mut client = Client(Channel::connect(address, deadline)?);
        let place = client.introduce(id)?;
        client.init()?;
        let outcome = work(&mut client, place);
        let farewell = client.finalize();
        outcome.and_then(|value| farewell.map(|()| value))
    };
    visit().map_err(|error| error.within(format_args!("PMI_PORT {address}")))
}
