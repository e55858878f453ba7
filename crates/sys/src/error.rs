//! The one error type, which names the cause and the rank at fault.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits::{address_space_remedy, descriptor_remedy};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument was refused before anything was sent. The communicator stays usable.
    InvalidArgument,
    /// A setting has a bad value, or differs between ranks.
    Setting,
    /// The library was used in a way that it does not allow.
    Usage,
    /// Ranks made calls that do not fit together.
    Mismatch,
    /// A rank that the call needs has died, aborted or left.
    PeerLost,
    /// Nothing moved for as long as the `timeout` setting allows.
    Timeout,
    /// This rank aborted the communicator.
    Aborted,
    /// The operating system refused a resource.
    System,
    /// A call into CUDA's driver failed.
    Cuda,
}

/// Why a call failed.
#[derive(Clone, Debug)]
pub struct Error(Arc<Report>);

/// An error in the form that crosses to other ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// What kind of thing went wrong.
    pub kind: ErrorKind,
    /// The rank at fault, if there is one.
    pub rank: Option<u32>,
    /// The cause, in words.
    pub message: String,
}

impl Error {
    /// An error for which no rank is at fault.
    #[cold]
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Report { kind, rank: None, message: message.into() }.into()
    }

    /// An error for which `rank` is at fault. The message should name it.
    #[cold]
    #[doc(hidden)]
    pub fn blaming(rank: impl TryInto<u32>, kind: ErrorKind, message: impl Into<String>) -> Self {
        Report { kind, rank: rank.try_into().ok(), message: message.into() }.into()
    }

    /// For an argument that is refused.
    #[cold]
    #[doc(hidden)]
    pub fn argument(message: String) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// For work on a communicator that the program has closed.
    #[cold]
    #[doc(hidden)]
    pub fn closed() -> Self {
        Self::new(ErrorKind::Usage, "the communicator has been closed")
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank at fault, if there is one.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank.map(|rank| rank as usize)
    }

    /// The same error in the form that crosses to other ranks.
    #[doc(hidden)]
    pub fn report(&self) -> Report {
        (*self.0).clone()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<Report> for Error {
    fn from(report: Report) -> Self {
        Self(Arc::new(report))
    }
}

/// Says what a failed system call was for.
pub trait Context<T> {
    /// Turns a failure into "cannot `purpose`", with the cause and any remedy.
    fn to(self, purpose: &str) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Context<T> for Result<T, E> {
    fn to(self, purpose: &str) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let remedy = match error.raw_os_error() {
                Some(libc::EMFILE) => descriptor_remedy(),
                // A thread that finds no room for its stack is refused with the second.
                Some(libc::ENOMEM | libc::EAGAIN) => address_space_remedy(),
                _ => String::new(),
            };
            Error::new(ErrorKind::System, format!("cannot {purpose}: {error}{remedy}"))
        })
    }
}

/// `rank 1, rank 4 and rank 5`, cut short when there are many.
pub fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 8;
    let hidden = items.len().saturating_sub(SHOWN);
    let mut items: Vec<_> = items.take(SHOWN).collect();
    let last = if hidden > 0 { format!("{hidden} more") } else { items.pop().unwrap_or_default() };
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}
