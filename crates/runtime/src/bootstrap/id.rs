//! The value that a job's ranks share, by which they find and trust each other.

use std::fmt;

use crate::error::{Error, Result};
use crate::process::random;

/// The first bytes of an id; the last of them is the version of its layout.
const MAGIC: [u8; 8] = *b"tuttiid\x01";

/// Names one communicator that is about to be made. One rank generates it and hands it to the others.
///
/// It is a secret: whoever has it can join.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId {
    key: [u8; 32],
}

impl UniqueId {
    /// A new random id.
    pub fn generate() -> Result<Self> {
        Ok(Self { key: random()? })
    }

    /// The id of the job that has this secret and this name, either of which may be empty.
    pub(crate) fn of_job(secret: &[u8], name: &str) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("tutti job");
        Self { key: hasher.update(blake3::hash(secret).as_bytes()).update(name.as_bytes()).finalize().into() }
    }

    /// The id as NCCL's API carries it.
    pub fn to_bytes(self) -> [u8; 128] {
        let mut bytes = [0; 128];
        bytes[..8].copy_from_slice(&MAGIC);
        bytes[8..40].copy_from_slice(&self.key);
        bytes
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 128]) -> Result<Self> {
        let key = bytes.strip_prefix(&MAGIC).and_then(|rest| rest.first_chunk().copied());
        let refused = || Error::argument("id: these bytes are not a unique id made by this version of Tutti".into());
        key.map(|key| Self { key }).ok_or_else(refused)
    }

    /// The name of the socket at which the ranks meet. Anybody on the host can see it.
    pub(super) fn place(&self) -> String {
        format!("job/{}", &blake3::keyed_hash(&self.key, b"place").to_hex()[..32])
    }

    /// Shows that the sender has the id, without giving it away.
    pub(super) fn proof(&self) -> [u8; 32] {
        blake3::keyed_hash(&self.key, b"proof").into()
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("UniqueId").finish_non_exhaustive()
    }
}
