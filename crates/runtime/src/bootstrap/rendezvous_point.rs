//! Where a job's ranks meet. Those on the root's host call its Unix socket. On every other host one rank calls the root
//! over TCP, and becomes the [relay](super::relay) of the rest.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::{Socket, Type};
use tutti_control::meeting::{Door, Parent};
use tutti_plan::Rank;
use tutti_settings::Settings;
use tutti_sys::clock::Stopwatch;
use tutti_sys::error::{Context, Error, ErrorKind, Result};
use tutti_sys::limits::raise_descriptor_limit;
use tutti_sys::poll::readable;
use tutti_sys::unix_socket;
use tutti_transport::connect::connection::Connection;
use tutti_transport::connect::handshake::{Credentials, Key, is_wrong_key, was_dropped};
use tutti_transport::connect::handshake_poller::{Event, HandshakePoller};
use tutti_transport::connect::rail::{self, Rail};

use super::relay::Election;
use super::root::{self, Root};
use super::session::Session;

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

    /// The name of the Unix socket of the relay for the ranks that have these `settings`.
    fn relay_name(&self, settings: &Settings) -> String {
        let mut addresses = self.addresses.clone();
        addresses.sort_unstable();
        let place = format!("relay {:?}", (&self.here, addresses, &settings.host_id));
        format!("relay/{}", &blake3::keyed_hash(&self.key, place.as_bytes()).to_hex()[..32])
    }

    /// Connects `rank` of `size` to the tree. `before_each_try` lets rank 0 open the root as soon as its place is free.
    pub fn enter<'s>(
        &self,
        rank: Rank,
        size: u32,
        settings: &'s Settings,
        timeout: Duration,
        mut before_each_try: impl FnMut() -> Result<()>,
    ) -> Result<Session<'s>> {
        raise_descriptor_limit();
        let mut search = Search {
            point: self,
            credentials: Credentials { key: self.key, encrypts: settings.encryption },
            relay_name: self.relay_name(settings),
            takes_relay: true,
            is_apart: settings.host_id.is_some(),
            handshake_poller: HandshakePoller::new().to("create an event queue")?,
            calling: Vec::new(),
            relay_listener: None,
            has_tried_here: false,
            failures: self.addresses.iter().map(|_| None).collect(),
            turn: 0,
        };
        let mut stopwatch = Stopwatch::start();
        let mut pause = Duration::from_micros(200);
        let (target, connection) = loop {
            before_each_try()?;
            if let Err(error) = search.call() {
                // A rank that lacks the descriptors for a relay calls the root itself, so that all hear why it fails.
                search.relay_listener.take().ok_or(error)?;
                search.takes_relay = false;
            }
            if let Some(found) = search.wait()? {
                break found;
            }
            if search.is_hopeless() {
                return Err(self.unreachable(rank, ErrorKind::PeerLost, "", &search.failures));
            }
            if stopwatch.elapsed() >= timeout {
                return Err(self.unreachable(
                    rank,
                    ErrorKind::Timeout,
                    &format!(" within {timeout:?}"),
                    &search.failures,
                ));
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        };
        let Search { credentials, relay_name: name, relay_listener, handshake_poller, .. } = search;
        drop(handshake_poller);
        let Some(listener) = relay_listener else {
            let parent = if target == Target::Relay { Parent::UnknownRelay } else { Parent::Root };
            return Ok(Session::new(rank, size, settings, connection, parent, None));
        };
        let root_door = match target {
            Target::Address(at) => Door { is_tcp: true, address: self.addresses[at].to_string() },
            _ => Door { is_tcp: false, address: self.place().unwrap_or_default() },
        };
        let election = Election { rank, size, credentials, listener, name, uplink: connection, root_door };
        let (connection, thread) = election.start(settings)?;
        Ok(Session::new(rank, size, settings, connection, Parent::Root, thread))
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

/// Whom a call is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    /// The root, at its Unix socket or at one of its addresses.
    Here,
    Address(usize),
    Relay,
}

/// One rank's search for the tree.
struct Search<'a> {
    point: &'a RendezvousPoint,
    credentials: Credentials,
    relay_name: String,
    takes_relay: bool,
    /// The rank pretends to be on a host of its own, so it takes a relay even on the root's machine.
    is_apart: bool,
    handshake_poller: HandshakePoller<Target>,
    calling: Vec<Target>,
    /// Held while this rank calls the root for its host. If that fails it lets go, so that each rank learns the cause.
    relay_listener: Option<Socket>,
    /// Whether it has looked for the root's Unix socket since it last waited for a relay.
    has_tried_here: bool,
    /// The last error at each address, and which address is next.
    failures: Vec<Option<io::Error>>,
    turn: usize,
}

impl Search<'_> {
    /// Starts the next call, if there is one to make.
    fn call(&mut self) -> Result<()> {
        if self.calling.contains(&Target::Here) || self.calling.contains(&Target::Relay) {
            return Ok(());
        }
        let has_addresses = !self.point.addresses.is_empty();
        if self.takes_relay && self.relay_listener.is_none() {
            if !self.is_apart && (self.call_here()? || !has_addresses) {
                return Ok(());
            }
            self.has_tried_here = false;
            if self.call_unix(&self.relay_name.clone(), Target::Relay)? {
                return Ok(());
            }
            self.relay_listener = unix_socket::listen(&self.relay_name, Type::STREAM).to("listen on a Unix socket")?;
            if self.relay_listener.is_none() {
                return Ok(());
            }
        }
        if self.call_here()? {
            return Ok(());
        }
        let count = self.point.addresses.len();
        let mut turns = (self.turn..self.turn + count).map(|at| at % count);
        if let Some(at) = turns.find(|&at| !self.calling.contains(&Target::Address(at))) {
            self.turn = at + 1;
            let socket = rail::dial(self.point.addresses[at]);
            let target = Target::Address(at);
            match socket.and_then(|socket| self.handshake_poller.call(socket, self.credentials, [0; _], target)) {
                Ok(_) => self.calling.push(target),
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Err(error).to("open a socket"),
                Err(error) => self.failures[at] = Some(error),
            }
        }
        Ok(())
    }

    fn call_here(&mut self) -> Result<bool> {
        self.has_tried_here = true;
        self.point.place().map_or(Ok(false), |place| self.call_unix(&place, Target::Here))
    }

    /// Says whether anybody listens there.
    fn call_unix(&mut self, name: &str, target: Target) -> Result<bool> {
        let Some(socket) = unix_socket::connect(name, Type::STREAM).to("connect to a Unix socket")? else {
            return Ok(false);
        };
        let credentials = Credentials { encrypts: false, ..self.credentials };
        self.handshake_poller.call(socket, credentials, [0; _], target).to("watch a socket")?;
        self.calling.push(target);
        Ok(true)
    }

    /// Gives the calls that are under way a moment. Returns the first that is answered.
    fn wait(&mut self) -> Result<Option<(Target, Connection)>> {
        let end = Instant::now() + HEAD_START;
        while !self.calling.is_empty() && !readable([&self.handshake_poller], end).to("wait for rank 0")?.is_empty() {
            for event in self.handshake_poller.pump() {
                let Event::Answered(target, answer) = event else { continue };
                self.calling.retain(|&other| other != target);
                match (answer, target) {
                    (Ok((_, connection)), _) => return Ok(Some((target, connection))),
                    (Err(error), Target::Address(at)) => self.failures[at] = Some(error),
                    // A root that has many callers drops some, and still listens.
                    (Err(error), _) => self.has_tried_here &= !was_dropped(&error),
                }
            }
        }
        if let Some(listener) = self.relay_listener.take_if(|_| self.calling.is_empty()) {
            // A forked child may have a copy.
            let _ = listener.shutdown(std::net::Shutdown::Both);
        }
        Ok(None)
    }

    /// Whether the root has been looked for everywhere, and will not come.
    fn is_hopeless(&self) -> bool {
        let opens_late = self.point.opens_late;
        let is_final = |error: &io::Error| {
            !(opens_late || was_dropped(error)) || is_wrong_key(error) || error.kind() == io::ErrorKind::InvalidData
        };
        let may_be_here = !self.has_tried_here || self.calling.contains(&Target::Here);
        let may_open_here = opens_late && self.failures.is_empty();
        !may_be_here && !may_open_here && self.failures.iter().all(|failure| failure.as_ref().is_some_and(is_final))
    }
}
