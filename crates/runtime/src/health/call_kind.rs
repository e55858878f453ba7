//! What a call is, as far as statistics tell calls apart.

use serde::{Deserialize, Serialize};
use tutti_plan::Collective;

/// A collective, a send or a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CallKind(u8);

impl CallKind {
    pub const SEND: Self = Self(Collective::ALL.len() as u8);
    pub const RECEIVE: Self = Self(Self::SEND.0 + 1);
    pub const COUNT: usize = Self::RECEIVE.0 as usize + 1;

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    /// It is below [`Self::COUNT`].
    pub fn index(self) -> usize {
        usize::from(self.0) % Self::COUNT
    }

    pub fn name(self) -> &'static str {
        let collective = Collective::ALL.into_iter().find(|&it| Self::from(it) == self);
        collective.map_or(if self == Self::SEND { "send" } else { "receive" }, Collective::name)
    }
}

impl From<Collective> for CallKind {
    fn from(collective: Collective) -> Self {
        Self(collective as u8)
    }
}

/// The call in which a rank waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WaitingCall {
    pub kind: CallKind,
    /// The number of a collective in host memory.
    pub sequence: Option<u64>,
}

impl From<CallKind> for WaitingCall {
    fn from(kind: CallKind) -> Self {
        Self { kind, sequence: None }
    }
}
