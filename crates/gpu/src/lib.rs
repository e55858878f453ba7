//! Tutti's GPU engine: it runs the host's schedules, and sends and receives, on a CUDA stream.
//!
//! The order of calls is [`Gpu::attach`] on all ranks, any number of [`Gpu::enqueue`], a wait such as [`Gpu::finish`],
//! and the drop.
//!
//! Its calls take raw pointers and are not a stable API. Programs use `tutti-ccl`. `docs/gpus.md` explains the design.

mod attach;
mod call;
mod captured;
mod compile;
mod counts;
mod deferred_free;
mod diagnosis;
mod distance;
mod engine;
mod gpu;
mod group;
mod hold;
mod launch;
mod layout;
mod links;
mod lower;
mod memory;
mod messages;
mod planner;
mod plans;
mod pool;
mod program;
mod proxy;
mod queue;
mod staging;
mod storage;
mod wake;

pub use compile::{compile, launch_nothing, load_kernel};
pub use deferred_free::free_when_idle;
pub use gpu::Gpu;
pub use group::Queued;
use tutti_runtime::{Error, ErrorKind};
use tutti_sys::thread::unpoisoned;

/// Converts a CUDA error to the library's error.
#[cold]
pub fn cuda_error(error: tutti_cuda::Error) -> Error {
    Error::new(if error.is_from_driver() { ErrorKind::Cuda } else { ErrorKind::System }, error.to_string())
}
