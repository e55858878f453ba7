//! Tutti's host runtime: start-up, links and the engine.
//!
//! Its calls take raw pointers and are not a stable API. Programs use `tutti-ccl`.

mod bootstrap;
mod call;
mod check;
mod communicator;
mod copy;
mod diagnose;
mod driver;
mod engine;
mod error;
mod mail;
mod net;
mod patience;
mod process;
mod request;
mod roster;
mod shm;
mod signature;
mod split;

pub use bootstrap::{MAX_RANKS_A_HOST, UniqueId};
pub use call::{Blocks, Call, Incoming, Outgoing, Status, Work};
pub use communicator::Communicator;
pub use error::{Error, ErrorKind, Result};
pub use request::{Drive, Request, wait_all};
pub use shm::heap::SharedBuffer;
pub use tutti_kernels::{DataType, Operation};
pub use tutti_plan::Collective;
pub use tutti_settings::Settings;
