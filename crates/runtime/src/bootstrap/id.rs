//! The value that a communicator's ranks share, by which they find and trust each other.

use std::fmt;
use std::net::SocketAddr;
use std::time::Instant;

use tutti_settings::Settings;

use super::messages::{GRACE, Hello};
use super::root::UNTIL_USED;
use super::venue::{Venue, listen_anywhere};
use crate::error::{Error, Result};
use crate::net::address::{pack, unpack};
use crate::net::handshake::Key;
use crate::process::{self, random};

/// The first bytes of an id; the last of them is the version of its layout.
const MAGIC: [u8; 8] = *b"tuttiid\x01";
/// As many as fit after the magic, the key and the port.
const MAX_ADDRESSES: usize = 5;

/// Names one communicator that is about to be made. One process generates it and hands it to all ranks.
///
/// It is a secret: whoever has it can join. It serves once, and the process that made it must live until then.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId {
    pub(super) key: Key,
    port: u16,
    /// All zeros past the last.
    ips: [[u8; 16]; MAX_ADDRESSES],
}

impl UniqueId {
    /// A new id, for which this process listens where the `interfaces` setting says, or else on all of them.
    pub fn generate(settings: &Settings) -> Result<Self> {
        let (listener, addresses) = listen_anywhere(settings)?;
        Self::at(&addresses)?.opened(Some(listener))
    }

    /// A new id for ranks on this host alone, which opens no port.
    pub fn generate_local() -> Result<Self> {
        Self::at(&[])?.opened(None)
    }

    fn opened(self, listener: Option<std::sync::Arc<socket2::Socket>>) -> Result<Self> {
        if let Some(root) = self.venue().open(UNTIL_USED, || listener)? {
            process::roots().insert(self.key, root);
        }
        Ok(self)
    }

    /// Stops listening for an id that will not be used, if this process made it.
    pub fn discard(&self) {
        let Some(root) = process::roots().remove(&self.key) else { return };
        // A job whose only rank has come and hung up is over, so the root ends at once.
        let (hello, deadline) = (Hello { rank: 0, size: 1, terms: Vec::new() }, Instant::now() + GRACE);
        if self.venue().enter(0, GRACE, || Ok(())).is_ok_and(|wire| wire.send(&hello, deadline).is_ok()) {
            let _ = root.join();
        }
    }

    /// A random key with these addresses, which share a port.
    pub(super) fn at(addresses: &[SocketAddr]) -> Result<Self> {
        let ips = std::array::from_fn(|at| addresses.get(at).map_or([0; 16], |address| pack(address.ip())));
        Ok(Self { key: random()?, port: addresses.first().map_or(0, SocketAddr::port), ips })
    }

    pub(super) fn venue(&self) -> Venue {
        let addresses = self.ips.iter().filter(|&&ip| ip != [0; 16]).map(|&ip| SocketAddr::new(unpack(ip), self.port));
        let advice = "an id serves one communicator, its maker must still be running, and TUTTI_INTERFACES there picks the address";
        Venue {
            key: self.key,
            is_secret: true,
            addresses: addresses.collect(),
            here: Some(String::new()),
            opens_late: false,
            advice,
        }
    }

    /// The id as NCCL's API carries it.
    pub fn to_bytes(self) -> [u8; 128] {
        let bytes = [&MAGIC[..], &self.key, &self.port.to_le_bytes(), self.ips.as_flattened()].concat();
        std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 128]) -> Result<Self> {
        let parse = || {
            let (&key, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
            let (&port, rest) = rest.split_first_chunk()?;
            Some(Self { key, port: u16::from_le_bytes(port), ips: *rest.as_chunks().0.first_chunk()? })
        };
        parse()
            .ok_or_else(|| Error::argument("id: these bytes are not a unique id made by this version of Tutti".into()))
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("UniqueId").finish_non_exhaustive()
    }
}
