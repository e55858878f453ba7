//! The value that a communicator's ranks share, by which they find and trust each other.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use socket2::Socket;
use tutti_control::meeting::GRACE;
use tutti_plan::Rank;
use tutti_settings::Settings;
use tutti_sys::error::{Error, ErrorKind, Result};
use tutti_sys::fork::PerProcess;
use tutti_sys::random;
use tutti_sys::thread::unpoisoned;
use tutti_transport::connect::address::{pack, unpack};
use tutti_transport::connect::handshake::Key;

use super::environment::warn_of_open_store;
use super::rendezvous_point::{RendezvousPoint, job_key, listen_anywhere};
use super::root::{Root, UNTIL_USED};

/// The first bytes of an id; the last of them is the version of its layout.
const MAGIC: [u8; 8] = *b"tuttiid\x02";
/// As many as fit after the other fields.
const MAX_ADDRESSES: usize = 5;

/// Names one communicator that is about to be made. One process generates it and hands it to all ranks.
///
/// It is a secret: whoever has it can join, with TUTTI_SECRET too if its maker has that. It serves once, and the
/// process that made it must live until then.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId {
    pub(super) token: Key,
    /// Enough for a clear error, and too little to find the secret by.
    secret_check: [u8; 2],
    port: u16,
    /// All zeros past the last.
    ips: [[u8; 16]; MAX_ADDRESSES],
}

/// The root that runs in this process for an id that it has made.
pub struct Host {
    rendezvous_point: RendezvousPoint,
    pub(super) root: Root,
}

/// The roots of the ids that this process has made, by token.
pub(super) fn roots() -> MutexGuard<'static, HashMap<Key, Host>> {
    static ROOTS: PerProcess<Mutex<HashMap<Key, Host>>> = PerProcess::new();
    unpoisoned(ROOTS.get().lock())
}

impl UniqueId {
    /// A new id, for which this process listens where the `interfaces` setting says, or else on all of them.
    pub fn generate(settings: &Settings) -> Result<Self> {
        let (listener, addresses) = listen_anywhere(settings)?;
        Self::new(settings)?.at(&addresses).opened(Some(listener), settings)
    }

    /// A new id for ranks on this host alone, which opens no port.
    pub fn generate_local(settings: &Settings) -> Result<Self> {
        Self::new(settings)?.opened(None, settings)
    }

    /// A new id that PyTorch may hand round through its store, which anybody can read. Without a secret, a job that is
    /// on one host opens no port.
    pub fn generate_for_any_program(settings: &Settings) -> Result<Self> {
        match tutti_launch::is_torch_job_on_one_host() {
            Some(true) if settings.secret.is_none() => return Self::generate_local(settings),
            Some(false) if std::env::var("RANK").is_ok_and(|rank| rank == "0") => warn_of_open_store(settings),
            _ => {}
        }
        Self::generate(settings)
    }

    /// For an id that this process has made with [`Self::generate_local`]: one for the same communicator that also
    /// serves other hosts.
    pub fn widen(&self, settings: &Settings) -> Result<Self> {
        let (listener, addresses) = listen_anywhere(settings)?;
        let hosts = roots();
        let host = hosts.get(&self.token).ok_or_else(|| Error::argument("id: it has been used already".into()))?;
        host.root.add_listener(listener);
        host.rendezvous_point.knock();
        Ok(self.at(&addresses))
    }

    fn opened(self, listener: Option<Arc<Socket>>, settings: &Settings) -> Result<Self> {
        let rendezvous_point = self.rendezvous_point(settings);
        if let Some(root) = rendezvous_point.open(UNTIL_USED, || listener)? {
            roots().insert(self.token, Host { rendezvous_point, root });
        }
        Ok(self)
    }

    /// Stops listening for an id that will not be used, if this process made it.
    pub fn discard(&self) {
        let Some(Host { rendezvous_point, root }) = roots().remove(&self.token) else { return };
        // A job whose only rank has come with an error is over, so the root ends at once.
        if let Ok(session) = rendezvous_point.enter(0, 1, &Settings::default(), GRACE, || Ok(())) {
            let _ = session.arrive(Vec::new(), Err(Error::closed()));
            drop(session);
            root.join();
        }
    }

    /// A random token, without addresses.
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let token = random()?;
        Ok(Self { token, secret_check: secret_check(&token, settings), port: 0, ips: Default::default() })
    }

    /// The same with these addresses, which share a port.
    pub(super) fn at(self, addresses: &[SocketAddr]) -> Self {
        let ips = std::array::from_fn(|at| addresses.get(at).map_or([0; 16], |address| pack(address.ip())));
        Self { port: addresses.first().map_or(0, SocketAddr::port), ips, ..self }
    }

    /// Refuses a rank whose secret is plainly not that of the id's maker. The bootstrap would only turn it away.
    pub(super) fn check_secret(&self, rank: Rank, settings: &Settings) -> Result<()> {
        if secret_check(&self.token, settings) != self.secret_check {
            let message = format!("TUTTI_SECRET differs between rank {rank} and the maker of its unique id");
            return Err(Error::blaming(rank, ErrorKind::Setting, message));
        }
        Ok(())
    }

    pub(super) fn rendezvous_point(&self, settings: &Settings) -> RendezvousPoint {
        let addresses = self.ips.iter().filter(|&&ip| ip != [0; 16]).map(|&ip| SocketAddr::new(unpack(ip), self.port));
        let remote = match self.port {
            0 => "this one serves only its maker's host, as it does in a PyTorch job on one host without TUTTI_SECRET",
            _ => "TUTTI_INTERFACES there picks the address",
        };
        RendezvousPoint {
            key: job_key(settings, &self.token),
            is_secret: true,
            addresses: addresses.collect(),
            here: Some(String::new()),
            opens_late: false,
            advice: format!("an id serves one communicator, its maker must still be running, and {remote}"),
        }
    }

    /// The id as NCCL's API carries it.
    pub fn to_bytes(self) -> [u8; 128] {
        let bytes =
            [&MAGIC[..], &self.token, &self.secret_check, &self.port.to_le_bytes(), self.ips.as_flattened()].concat();
        std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 128]) -> Result<Self> {
        let parse = || {
            let (&token, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
            let (&secret_check, rest) = rest.split_first_chunk()?;
            let (&port, rest) = rest.split_first_chunk()?;
            Some(Self { token, secret_check, port: u16::from_le_bytes(port), ips: *rest.as_chunks().0.first_chunk()? })
        };
        parse()
            .ok_or_else(|| Error::argument("id: these bytes are not a unique id made by this version of Tutti".into()))
    }
}

fn secret_check(token: &Key, settings: &Settings) -> [u8; 2] {
    let [first, second, ..] = job_key(settings, &[&token[..], b"check"].concat());
    [first, second]
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("UniqueId").finish_non_exhaustive()
    }
}
