//! Between hosts: who may connect, where ranks listen, and the links themselves.

pub(crate) mod address;
pub(crate) mod fabric;
pub(crate) mod far;
pub(crate) mod gate;
pub(crate) mod grapevine;
pub(crate) mod handshake;
pub(crate) mod link;
pub(crate) mod network;
pub(crate) mod rail;
pub(crate) mod reach;
mod stream;
pub(crate) mod switchboard;
