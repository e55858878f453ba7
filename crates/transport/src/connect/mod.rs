//! TCP connections between ranks: where ranks listen, who may connect, and how a connection reaches its user.

pub mod address;
pub mod doorbell;
pub mod gate;
pub mod handshake;
pub mod listeners;
pub mod rail;
pub mod switchboard;
