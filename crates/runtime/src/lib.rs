//! Tutti's host runtime: start-up, links and the engine.
//!
//! Its calls take raw pointers and are not a stable API. Programs use `tutti-ccl`.

mod bootstrap;
mod call;
mod check;
mod communicator;
mod completion;
mod device_call_log;
mod diagnose;
mod engine;
mod explain;
mod group;
mod health;
pub mod inspect;
mod links;
pub mod locality;
mod p2p;
mod policy;
mod progress;
mod remote;
mod request;
mod scratch;
mod selection;
mod shrink;
mod signature;
mod split;
mod tables;
mod trace;
mod transfer;
mod waiting;

pub use bootstrap::{MAX_RANKS_A_HOST, UniqueId, site, warn_of_open_store};
pub use call::{Call, Incoming, Meaning, Outgoing, Status, Work};
pub use communicator::Communicator;
pub use completion::{Options, Staging, Waiter};
pub use device_call_log::DeviceCallLog;
pub use explain::{Explanation, expected_network};
pub use progress::exit::announce_exit;
pub use request::{Drive, Request, wait_all};
pub use selection::{Selection, depends_on_order};
pub use signature::Signature;
pub use tables::{find_table, machine_kind};
pub use tutti_plan::Collective;
pub use tutti_plan::segments::Blocks;
pub use tutti_reduce::{DataType, Operation};
pub use tutti_settings::Settings;
pub use tutti_sys::error::{Error, ErrorKind, Result, list};
pub use tutti_sys::random;
pub use tutti_sys::thread::spawn;
pub use tutti_transport::shm::heap::{SharedBuffer, View};
pub use tutti_transport::shm::lease::{Lease, LeaseWatch};
