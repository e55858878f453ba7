//! The meeting at which a job's ranks find each other: everybody tells rank 0, and rank 0 tells everybody.

use std::io;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tutti_plan::Rank;

use super::UniqueId;
use crate::error::{Context, Error, ErrorKind, Report, Result, list};
use crate::process::socket::{Socket, readable};

/// How long rank 0 keeps telling latecomers of a fault, and how much longer than rank 0 the others wait.
const GRACE: Duration = Duration::from_secs(1);

/// What a rank says first. Its layout never changes, so that any two versions can tell that they differ.
#[derive(Serialize, Deserialize)]
struct Hello {
    proof: [u8; 32],
    rank: Rank,
    /// The names and values of what all ranks must agree on.
    terms: Vec<(String, String)>,
}

/// A rank's connections: to all others for rank 0, and to rank 0 for the others.
pub struct Meeting {
    rank: Rank,
    sockets: Vec<Socket>,
    timeout: Duration,
}

impl Meeting {
    /// Waits until all `size` ranks have come with the same `terms`.
    pub fn attend(
        id: &UniqueId,
        rank: Rank,
        size: u32,
        terms: Vec<(String, String)>,
        timeout: Duration,
    ) -> Result<Self> {
        let (place, deadline) = (id.place(), Instant::now() + timeout);
        let hello = Hello { proof: id.proof(), rank, terms };
        let mut pause = Duration::from_micros(100);
        loop {
            if rank == 0
                && let Some(listener) = Socket::listen(&place).to("listen on a Unix socket")?
            {
                return Ok(Self { rank, sockets: host(listener, &hello, size, timeout)?, timeout });
            }
            // A second rank 0 connects like any other, and is told that it is one too many.
            if let Some(socket) = Socket::connect(&place).to("connect to rank 0")? {
                let meeting = Self { rank, sockets: vec![socket], timeout };
                return meeting.ask(&hello).map(|()| meeting);
            }
            if Instant::now() >= deadline {
                let message = format!(
                    "rank {rank} did not find rank 0 within {timeout:?}; all ranks must run on one host, as one user, \
                     with the same id or secret"
                );
                return Err(Error::blaming(0, ErrorKind::Timeout, message));
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(20));
        }
    }

    /// Gives rank 0 every rank's contribution, and every rank what rank 0 makes of them, or the first error.
    pub fn agree<Part, Whole>(&self, part: Result<Part>, combine: impl FnOnce(Vec<Part>) -> Whole) -> Result<Whole>
    where
        Part: Serialize + DeserializeOwned,
        Whole: Serialize + DeserializeOwned,
    {
        let part = part.map_err(|error| Report { rank: error.report().rank.or(Some(self.rank)), ..error.report() });
        if self.rank != 0 {
            return self.ask(&part);
        }
        let deadline = Instant::now() + self.timeout + GRACE / 2;
        let others = (1..).zip(&self.sockets).map(|(rank, socket)| {
            socket.receive(deadline).map_or_else(|error| Err(lost(rank, &error).report()), |(part, _)| part)
        });
        let verdict = [part].into_iter().chain(others).collect::<Result<_, Report>>().map(combine);
        tell(&self.sockets, &verdict);
        Ok(verdict?)
    }

    fn ask<Answer: DeserializeOwned>(&self, question: &impl Serialize) -> Result<Answer> {
        // If rank 0 has already answered and closed, the answer says more than the failure to send.
        let _ = self.sockets[0].send(question, &[]);
        let deadline = Instant::now() + self.timeout + GRACE;
        let mut answer = self.sockets[0].receive::<Result<Answer, Report>>(deadline);
        if answer.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionReset) {
            // The kernel reports our unread question once, ahead of any answer.
            answer = self.sockets[0].receive(deadline);
        }
        Ok(answer.map_err(|error| lost(0, &error))?.0?)
    }
}

fn lost(rank: Rank, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::TimedOut => {
            Error::blaming(rank, ErrorKind::Timeout, format!("rank {rank} stalled during start-up"))
        }
        _ => Error::blaming(rank, ErrorKind::PeerLost, format!("rank {rank} ended during start-up")),
    }
}

fn tell<'a>(sockets: impl IntoIterator<Item = &'a Socket>, verdict: &impl Serialize) {
    for socket in sockets {
        // A rank that has ended is noticed at the next exchange, or by the first call that needs it.
        let _ = socket.send(verdict, &[]);
    }
}

/// Rank 0's side: returns the sockets of ranks 1 and up.
fn host(listener: Socket, own: &Hello, size: u32, timeout: Duration) -> Result<Vec<Socket>> {
    let mut deadline = Instant::now() + timeout;
    let mut seats: Vec<Option<Socket>> = (1..size).map(|_| None).collect();
    let mut strangers = Vec::new();
    let (mut heard, mut fault) = (1, None::<Report>);
    while heard < size && Instant::now() < deadline {
        let ready = readable(strangers.iter().chain([&listener]), deadline).to("wait for the other ranks")?;
        let listening = strangers.len();
        for at in ready.into_iter().rev() {
            if at == listening {
                strangers.extend(listener.accept().to("accept a rank's connection")?);
                continue;
            }
            let socket = strangers.remove(at);
            let Ok((hello, _)) = socket.receive::<Hello>(deadline) else { continue };
            if blake3::Hash::from(hello.proof) != own.proof {
                continue;
            }
            heard += 1;
            if fault.is_none() {
                match admit(&hello, own, &mut seats) {
                    Ok(seat) => {
                        *seat = Some(socket);
                        continue;
                    }
                    Err(error) => fault = Some(error.report()),
                }
                deadline = deadline.min(Instant::now() + GRACE);
                tell(seats.iter().flatten(), &fault.clone().map_or(Ok(()), Err));
            }
            tell([&socket], &fault.clone().map_or(Ok(()), Err));
        }
    }
    // Before anybody is let go, so that the next meeting at this place cannot reach this one.
    listener.close();
    if let Some(fault) = fault {
        return Err(fault.into());
    }
    let missing: Vec<Rank> = (1..size).filter(|&rank| seats[rank as usize - 1].is_none()).collect();
    let verdict = missing.first().map_or(Ok(()), |&first| {
        let names = list(missing.iter().map(|rank| format!("rank {rank}")));
        Err(Error::blaming(first, ErrorKind::Timeout, format!("{names} did not join within {timeout:?}")).report())
    });
    tell(seats.iter().flatten(), &verdict);
    verdict?;
    Ok(seats.into_iter().flatten().collect())
}

/// The empty seat of the rank that said `hello`.
fn admit<'s>(hello: &Hello, own: &Hello, seats: &'s mut [Option<Socket>]) -> Result<&'s mut Option<Socket>> {
    let rank = hello.rank;
    if let Some(((name, ours), (_, theirs))) = own.terms.iter().zip(&hello.terms).find(|(ours, theirs)| ours != theirs)
    {
        let message = format!("all ranks need the same {name}, but rank 0 has {ours} and rank {rank} has {theirs}");
        return Err(Error::blaming(rank, ErrorKind::Setting, message));
    }
    let seat = (rank as usize).checked_sub(1).and_then(|at| seats.get_mut(at)).filter(|seat| seat.is_none());
    seat.ok_or_else(|| {
        Error::blaming(rank, ErrorKind::Usage, format!("two processes or threads joined as rank {rank}"))
    })
}
