//! Works out why a wait cannot end, and whose fault that is.
//!
//! The evidence is what ranks publish: their boards on this host, and what the others say when they are asked.

mod loss;
mod mismatch;
mod timeout;
mod vigil;
mod wait;

pub use loss::{Losses, lost, standing_fault};
pub use mismatch::stray_message;
pub use vigil::Vigil;
pub use wait::{Breakage, Wait};
