//! The value by which ranks that no launcher started find each other.

use crate::{Result, Settings};

/// Names one communicator that is about to be made; see [`Communicator::join`](crate::Communicator::join).
///
/// It is a secret: whoever has it can join, with `TUTTI_SECRET` too if its maker has that. It serves once, and the
/// process that made it must live until then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UniqueId(pub(crate) tutti_core::UniqueId);

impl UniqueId {
    /// A new id. Until it is used, this process listens for its ranks on the first of the `interfaces` setting, or
    /// on all interfaces if that is not set.
    pub fn generate(settings: &Settings) -> Result<Self> {
        tutti_core::UniqueId::generate(&settings.0).map(Self)
    }

    /// The id as it is handed to other processes, and as NCCL's API has it.
    pub fn to_bytes(self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 128]) -> Result<Self> {
        tutti_core::UniqueId::from_bytes(bytes).map(Self)
    }
}
