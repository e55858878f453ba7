//! TCP connections between ranks: where ranks listen, who may connect, and how a connection reaches its user.

pub mod address;
mod cipher;
pub mod connection;
pub mod connection_manager;
pub mod detector_queue;
pub mod framed;
pub mod handshake;
pub mod handshake_poller;
pub mod listeners;
pub mod rail;
