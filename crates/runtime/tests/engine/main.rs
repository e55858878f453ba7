//! The real engine, with ranks as threads and as processes.

mod bed;
mod campaign;
mod collectives;
mod containers;
mod defaults;
mod device_side;
mod edges;
mod fabric;
mod faults;
mod hierarchy;
mod job;
mod locality;
mod messages;
mod mismatches;
mod network;
mod recovery;
mod reference;
mod resources;
mod start_up;
mod timeouts;
mod tuning;
mod waiting;
