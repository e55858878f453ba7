//! The parts of libfabric that Tutti uses, loaded at run time.
//!
//! A [`Library`] makes [`Offer`]s, each a provider on one NIC. An offer opens as an [`Endpoint`]: a reliable
//! unconnected endpoint with its own domain, address vector and completion queue.

mod abi;
mod endpoint;
mod exit;
mod library;
mod offer;
mod operation;
mod signals;
mod strict;

pub use endpoint::{Endpoint, Peer};
pub use library::{LOCAL, Library, devices, local};
pub use offer::{HARDWARE, Offer};
pub use operation::{Buffer, Completion, Region};
