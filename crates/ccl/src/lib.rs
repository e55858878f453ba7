//! Collective communication: allreduce and its kin, among processes or threads.
//!
//! A job is a number of *ranks* that run the same program. Each has a [`Communicator`], and all of them make the same
//! collective calls on it in the same order.
//!
//! ```
//! use tutti_ccl::{Communicator, Op};
//!
//! // Under `tutti run -n 4` this is one of four ranks. On its own it is the only one.
//! let comm = Communicator::from_env()?;
//! let mut total = [0.0_f32; 2];
//! comm.allreduce(&[1.0, 0.5], &mut total, Op::Sum)?;
//! assert_eq!(total[0], comm.size() as f32);
//! # Ok::<(), tutti_ccl::Error>(())
//! ```
//!
//! Every blocking method has a constructor of the same name on [`Call`], which describes the call without making it.
//! There are four ways to make one:
//!
//! | Way | The call moves | Its buffers are |
//! |---|---|---|
//! | [`Communicator::run`] | until it returns | borrowed |
//! | [`group`] | together with others, until all are complete | borrowed |
//! | [`Scope::start`] | in the background | borrowed until the [`scope`] ends |
//! | [`Communicator::start`] | in the background | owned by a [`Pending`] |
//!
//! So no safe code can touch or free a buffer that is in flight. For buffers in GPU memory, see [`Gpu`].
//!
//! # Errors
//!
//! An error of kind [`ErrorKind::InvalidArgument`] names the argument; nothing was sent, and the communicator is still
//! usable. When ranks disagree about a call, or one is lost or too slow, the communicator fails for good, and the
//! outputs of the calls in progress are unspecified.

mod buffer;
mod call;
mod collectives;
mod communicator;
mod element;
mod flight;
mod gpu;
pub mod groups;
mod id;
mod layout;
mod settings;
mod threads;
mod topology;

pub use buffer::Buffer;
pub use call::{Call, Compression};
pub use communicator::Communicator;
pub use element::{Element, Op, Reducible};
pub use flight::{Pending, Request, Scope, group, scope};
pub use gpu::{Gpu, GpuBuffer, GpuCall};
pub use id::UniqueId;
pub use layout::Block;
pub use settings::Settings;
pub use threads::threads;
pub use topology::{GpuSite, NodeMemory, Topology};
pub use tutti_core::{Error, ErrorKind, Status, Straggler};
pub use tutti_reduce::{F8E4M3, F8E5M2, Located, bf16, f16};
pub use tutti_topology::GpuName;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[cold]
fn invalid(message: std::fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message.to_string())
}

/// Runs the manual's examples as doc tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../docs/rust.md")]
    struct Rust;
    #[doc = include_str!("../../../docs/topology.md")]
    struct Topology;
}
