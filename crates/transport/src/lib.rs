//! Moves bytes between ranks: through shared memory on one host, and over TCP or libfabric between hosts.
//!
//! It knows peers and bytes. What a message means, and whose fault a broken link is, are the runtime's business. This
//! is not a stable API.
//!
//! | A communicator has | and opens from it |
//! |---|---|
//! | a [`shm::directory::Directory`] of its members on this host | a [`shm::link::Link`] for each peer and channel |
//! | [`peers::Peers`], if it spans hosts | a [`net_link::NetLink`] for each, which hides TCP and libfabric |
//!
//! All communicators of a process share its [`context::ProcessContext`], and those of one job share a
//! [`network::Network`].
#![allow(missing_docs, reason = "only the runtime uses this crate, and many fields and accessors explain themselves")]

pub mod channel;
pub mod connect;
pub mod context;
pub mod copy;
pub mod message;
pub mod net_link;
pub mod network;
pub mod ofi;
pub mod peers;
pub mod service;
pub mod shm;
mod tcp;
