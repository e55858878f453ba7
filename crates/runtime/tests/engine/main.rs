//! The real engine, with ranks as threads and as processes.

mod collectives;
mod faults;
mod hierarchy;
mod job;
mod messages;
mod network;
mod recovery;
mod reference;
mod resources;
mod start_up;
