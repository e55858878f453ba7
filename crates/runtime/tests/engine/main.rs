//! The real engine, with ranks as threads and as processes.

mod bed;
mod campaign;
mod collectives;
mod containers;
mod defaults;
mod device_side;
mod edges;
mod encryption;
mod fabric;
mod fault_mixes;
mod faults;
mod hierarchy;
mod job;
mod locality;
mod messages;
mod mismatches;
mod network;
mod outages;
mod recovery;
mod reference;
mod resources;
mod scale;
mod start_up;
mod timeouts;
mod tuning;
mod waiting;
