//! What a machine is made of, and placing threads and memory on it.
//!
//! A [`Source`] says where to look, and gives the whole [`Topology`] or, for start-up, single facts at the price of a
//! few small files. Whatever the machine does not say is `None`; nothing is assumed to be on node 0.

pub mod affinity;
mod binding;
mod bus_id;
mod detector;
mod ids;
mod json;
pub mod memory;
mod model;
mod nvidia;
mod overlay;
mod paths;
mod source;
mod sysfs;
mod usable;
mod xml;

use std::fmt;

pub use binding::Binding;
pub use bus_id::BusId;
pub use detector::{Detector, GpuName};
pub use ids::IdSet;
pub use model::*;
pub use paths::PathKind;
pub use source::{Locality, Source};
pub use usable::Counts;

/// The result of reading or placing something.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What could not be read or placed, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The caller named something that is malformed, or is not on this machine.
    Input(String),
    /// The kernel or a driver refused, or does not say.
    System(String),
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Input(message) | Self::System(message)) = self;
        out.write_str(message)
    }
}

impl std::error::Error for Error {}

impl Error {
    /// The same as an error of the settings. Reading a machine fails only over a path that a setting gave.
    pub fn in_settings(self) -> tutti_sys::error::Error {
        tutti_sys::error::Error::new(tutti_sys::error::ErrorKind::Setting, self.to_string())
    }
}

impl From<Error> for tutti_sys::error::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Input(message) => Self::argument(message),
            Error::System(message) => Self::new(tutti_sys::error::ErrorKind::System, message),
        }
    }
}

impl From<tutti_cuda::Error> for Error {
    fn from(error: tutti_cuda::Error) -> Self {
        Self::System(error.to_string())
    }
}
