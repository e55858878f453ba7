//! Works out why a wait cannot end, and whose fault that is.
//!
//! The evidence is what ranks publish: their status blocks on this host, and what the others say when they are asked.

mod locate;
mod loss;
mod mismatch;
mod timeout;
mod wait;
mod watchdog;

pub use loss::{Losses, lost, standing_fault};
pub use mismatch::stray_message;
pub use wait::{LinkError, Wait};
pub use watchdog::Watchdog;
