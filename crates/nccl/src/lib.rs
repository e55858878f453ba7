//! NCCL's C API on Tutti. `include/nccl.h` declares and documents it.
//!
//! Every exported function trusts its caller as NCCL does: a pointer that is not null is valid for what the header
//! says is done with it, a communicator has not been destroyed, and buffers stay valid until the call is complete.

mod calls;
mod comm_id;
mod config;
mod create;
mod derive;
mod environment;
mod estimate;
mod gpu;
mod group;
mod handle;
mod launch;
mod lifecycle;
mod memory;
mod operations;
mod properties;
mod registered;
mod result;
mod setup;
mod task;
mod unsupported;

/// The release of NCCL whose symbols are all exported here.
const VERSION: std::ffi::c_int = 23207;
