//! The parts of libfabric that Tutti uses, loaded at run time.
//!
//! A [`Library`] makes [`Offer`]s, each a provider on one NIC. An offer opens as a [`Port`]: a reliable unconnected
//! endpoint with its own domain, address vector and completion queue.

mod abi;
mod library;
mod offer;
mod operation;
mod port;
mod signals;
mod strict;

pub use library::{LOCAL, Library, devices, local};
pub use offer::{HARDWARE, Offer};
pub use operation::{Buffer, Completion, Region};
pub use port::{Peer, Port};
