//! Links over TCP.

pub mod link;
mod resumption;
mod stream;
