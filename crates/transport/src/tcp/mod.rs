//! Links over TCP.

pub mod link;
mod stream;
