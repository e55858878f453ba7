//! One untyped communicator for host and GPU memory. The Rust, C and Python APIs translate their arguments and errors
//! to it, and use neither engine themselves.
//!
//! A front end takes these steps:
//!
//! 1. It makes a [`Communicator`], and [attaches](Communicator::attach) a GPU if it needs one.
//! 2. It describes a collective by [`Arguments`], whose lengths are checked against each other. C has no lengths, and
//!    so makes a [`Call`] directly.
//! 3. It [runs](Communicator::run) the call, [starts](Requests::start) it with others, or
//!    [queues](Communicator::enqueue) it on a stream. Each of these checks the call's root, counts and pointers first.
//!
//! Its calls take raw pointers and are not a stable API. Programs use `tutti-ccl`.

mod arguments;
mod communicator;
mod layout;
mod requests;

pub use arguments::{Arguments, Buffer, task};
pub use communicator::{Communicator, Counts};
pub use layout::Layout;
pub use requests::{Grouped, Requests};
pub use tutti_gpu::{Queued, cuda_error, free_when_idle};
pub use tutti_runtime::locality::detect as detect_topology;
pub use tutti_runtime::{
    Blocks, Call, Collective, DataType, Drive, Error, ErrorKind, Incoming, Meaning, Operation, Options, Outgoing,
    Request, Result, Settings, SharedBuffer, Stacks, Staging, Status, Straggler, UniqueId, Waiter, WireFormat, Work,
    announce_exit, provide_stacks, random, site, spawn, warn_of_open_store,
};

#[cold]
fn invalid(message: std::fmt::Arguments<'_>) -> Error {
    Error::argument(message.to_string())
}
