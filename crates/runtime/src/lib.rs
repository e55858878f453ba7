//! Tutti's host runtime: start-up, links and the engine.
//!
//! Its calls take raw pointers and are not a stable API. Programs use `tutti-ccl`.

mod bootstrap;
mod call;
mod check;
mod choice;
mod communicator;
mod completion;
mod copy;
mod device_track;
mod diagnose;
mod driver;
mod engine;
mod explain;
pub mod inspect;
mod leaving;
mod mail;
mod net;
mod patience;
mod process;
mod request;
mod roster;
mod shm;
mod shrink;
mod signature;
mod sketch;
mod split;
pub mod surroundings;
mod tables;
mod trace;

pub use bootstrap::{MAX_RANKS_A_HOST, UniqueId, site, warn_of_open_store};
pub use call::{Blocks, Call, Incoming, Meaning, Outgoing, Status, Work};
pub use choice::{Choice, Chooser, Reason, depends_on_order};
pub use communicator::Communicator;
pub use completion::{Options, Staging, Waiter};
pub use device_track::DeviceTrack;
pub use explain::{Explanation, expected_network};
pub use process::exit::announce_exit;
pub use request::{Drive, Request, wait_all};
pub use shm::heap::{SharedBuffer, View};
pub use shm::lease::{Lease, LeaseWatch};
pub use signature::Signature;
pub use tables::{find_table, machine_kind};
pub use tutti_plan::Collective;
pub use tutti_reduce::{DataType, Operation};
pub use tutti_settings::Settings;
pub use tutti_sys::error::{Error, ErrorKind, Result, list};
pub use tutti_sys::random;
pub use tutti_sys::thread::spawn;
