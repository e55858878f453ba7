//! What Tutti needs of the operating system, and the error type that reports a refusal.
//!
//! Nothing here knows a rank or a communicator. This is not a stable API.

pub mod clock;
pub mod error;
pub mod exit;
pub mod fork;
pub mod futex;
pub mod hash;
pub mod limits;
pub mod mapping;
pub mod poll;
pub mod rank;
pub mod text;
pub mod thread;
pub mod unix_socket;

use error::{Context, Result};

/// Bytes from the kernel's generator.
pub fn random<const BYTES: usize>() -> Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string())).to("get random bytes")?;
    Ok(bytes)
}
