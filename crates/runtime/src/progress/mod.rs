//! Who drives a communicator's engine: a thread of the program while it waits, and otherwise the progress thread.
//!
//! The program holds a [`handle::Handle`] on the shared [`state`]. Dropping the last one, or the process's [`exit`],
//! delivers the work that was started and leaves the communicator.

pub mod exit;
pub mod handle;
mod leaving;
pub mod state;
pub mod thread;
