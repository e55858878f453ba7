//! Where a job's ranks meet: at a Unix socket if they are on the root's host, and otherwise over TCP.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::{Socket, Type};
use tutti_plan::Rank;
use tutti_settings::Settings;
use tutti_sys::error::{Context, Error, ErrorKind, Result};
use tutti_sys::limits::raise_descriptor_limit;
use tutti_sys::poll::readable;
use tutti_sys::unix_socket;
use tutti_transport::connect::handshake::{Key, is_wrong_key, was_dropped};
use tutti_transport::connect::handshake_poller::{Event, HandshakePoller};
use tutti_transport::connect::rail::{self, Rail};

use super::root::{self, Root};
use super::wire::Wire;

/// How long one of the root's addresses is tried alone before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// A rendezvous point, and the key to it.
#[derive(Clone)]
pub struct RendezvousPoint {
    pub key: Key,
    /// Whether the key is a secret. If not, only the user id keeps others out, and the job must stay on one host.
    pub is_secret: bool,
    pub addresses: Vec<SocketAddr>,
    /// Tells apart the Unix sockets of jobs that share a key. Absent if the root is known to be on another host.
    pub here: Option<String>,
    /// Whether the root starts with rank 0, and so may not be there yet.
    pub opens_late: bool,
    /// What to check when the root cannot be reached.
    pub advice: String,
}

/// Derives a key from the user's secret and the job's name or token, either of which may be empty.
pub fn job_key(settings: &Settings, name: &[u8]) -> Key {
    let secret = blake3::hash(settings.secret.as_ref().map_or(&[], |secret| secret.bytes()));
    blake3::Hasher::new_derive_key("tutti job").update(secret.as_bytes()).update(name).finalize().into()
}

/// Listens on all of this host's addresses.
pub fn listen_everywhere(port: u16) -> io::Result<(Socket, SocketAddr)> {
    let wildcard: IpAddr = if rail::is_own(Ipv6Addr::UNSPECIFIED.into()) {
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        Ipv4Addr::UNSPECIFIED.into()
    };
    rail::listen(SocketAddr::new(wildcard, port))
}

/// Listens on a free port, and lists the addresses at which others may find it: the first rail's if the settings name
/// any, and otherwise all that this host has.
pub fn listen_anywhere(settings: &Settings) -> Result<(Arc<Socket>, Vec<SocketAddr>)> {
    let (listening, ips) = match Rail::named(&settings.interfaces, false)?.first() {
        Some(rail) => (rail::listen(SocketAddr::new(rail.ip, 0)), vec![rail.ip]),
        None => (listen_everywhere(0), rail::public_addresses()?),
    };
    let (listener, address) = listening.to("listen for the other ranks")?;
    Ok((Arc::new(listener), ips.into_iter().map(|ip| SocketAddr::new(ip, address.port())).collect()))
}

impl RendezvousPoint {
    /// The Unix socket's name, which anybody on the host can see.
    fn place(&self) -> Option<String> {
        let name = blake3::keyed_hash(&self.key, format!("place {}", self.here.as_ref()?).as_bytes());
        Some(format!("job/{}", &name.to_hex()[..32]))
    }

    /// Starts the root, unless one is there already. `tcp` gives its listener for other hosts, if it has one.
    pub fn open(&self, time_limit: Duration, tcp: impl FnOnce() -> Option<Arc<Socket>>) -> Result<Option<Root>> {
        raise_descriptor_limit();
        let local = self
            .place()
            .map_or(Ok(None), |place| unix_socket::listen(&place, Type::STREAM))
            .to("listen on a Unix socket")?;
        local
            .map(|local| {
                root::start([Arc::new(local)].into_iter().chain(tcp()).collect(), self.key, self.is_secret, time_limit)
            })
            .transpose()
    }

    /// Wakes the root, if it is on this host.
    pub fn knock(&self) {
        self.place().inspect(|place| _ = unix_socket::connect(place, Type::STREAM));
    }

    /// Connects to the root. `before_each_try` lets rank 0 open it as soon as its place is free.
    pub fn enter(
        &self,
        rank: Rank,
        timeout: Duration,
        mut before_each_try: impl FnMut() -> Result<()>,
    ) -> Result<Wire> {
        raise_descriptor_limit();
        let deadline = Instant::now() + timeout;
        let mut handshake_poller = HandshakePoller::new().to("create an event queue")?;
        // The Unix socket comes after the addresses.
        let local = self.addresses.len();
        let mut calling = vec![false; local + 1];
        let mut failures: Vec<Option<io::Error>> = self.addresses.iter().map(|_| None).collect();
        let mut turn = 0;
        let mut pause = Duration::from_micros(200);
        loop {
            before_each_try()?;
            if !calling[local] {
                if let Some(socket) = self
                    .place()
                    .map_or(Ok(None), |place| unix_socket::connect(&place, Type::STREAM))
                    .to("connect to a Unix socket")?
                {
                    calling[local] = handshake_poller.call(socket, self.key, [0; _], local).is_ok();
                } else if let Some(at) = (turn..turn + local).map(|at| at % local).find(|&at| !calling[at]) {
                    let call = rail::dial(self.addresses[at])
                        .and_then(|socket| handshake_poller.call(socket, self.key, [0; _], at));
                    calling[at] = call.is_ok();
                    turn = at + 1;
                    failures[at] = call.err().or(failures[at].take());
                }
            }
            let pause_ends = deadline.min(Instant::now() + HEAD_START);
            while calling.contains(&true)
                && !readable([&handshake_poller], pause_ends).to("wait for rank 0")?.is_empty()
            {
                for event in handshake_poller.pump() {
                    match event {
                        Event::Answered(_, Ok((_, socket))) => return Ok(Wire(socket)),
                        Event::Answered(at, Err(error)) => {
                            calling[at] = false;
                            failures.get_mut(at).map(|failure| failure.insert(error));
                        }
                        _ => {}
                    }
                }
            }
            let is_final = |error: &io::Error| {
                !(self.opens_late || was_dropped(error))
                    || is_wrong_key(error)
                    || error.kind() == io::ErrorKind::InvalidData
            };
            let is_hopeless = failures.iter().all(|failure| failure.as_ref().is_some_and(is_final))
                && !(self.opens_late && local == 0);
            if is_hopeless && !calling[local] {
                return Err(self.unreachable(rank, ErrorKind::PeerLost, "", &failures));
            }
            if Instant::now() >= deadline {
                return Err(self.unreachable(rank, ErrorKind::Timeout, &format!(" within {timeout:?}"), &failures));
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn unreachable(&self, rank: Rank, kind: ErrorKind, when: &str, failures: &[Option<io::Error>]) -> Error {
        let tried = self.addresses.iter().zip(failures).map(|(address, failure)| match failure {
            Some(error) => format!("at {address} ({error})"),
            None => format!("at {address} (no answer)"),
        });
        let tried = self.here.iter().map(|_| "on this host".into()).chain(tried).collect::<Vec<_>>().join(" or ");
        let advice = &self.advice;
        if self.opens_late {
            return Error::blaming(0, kind, format!("rank {rank} did not find rank 0{when} {tried}; {advice}"));
        }
        Error::new(kind, format!("rank {rank} did not find the job's meeting{when} {tried}; {advice}"))
    }
}
