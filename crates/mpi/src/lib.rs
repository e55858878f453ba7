//! `libtutti_mpi.so`, which has two uses that share no state.
//!
//! - [`preload`] stands in front of an MPI, and takes its blocking collectives. [`native`] is that MPI.
//! - [`trampoline`] is the whole MPI for JAX, which loads it through MPItrampoline.

mod element;
mod native;
mod preload;
mod trampoline;

use tutti_core::{Result, Settings};
use tutti_settings::Origin;

/// The user's settings. A rank of an MPI program may be hours late, so there is no timeout unless one is set.
fn load_settings() -> Result<Settings> {
    let mut settings = Settings::load()?;
    if settings.list().iter().any(|entry| entry.name == "timeout" && entry.origin == Origin::Default) {
        settings.timeout = Settings::NO_TIMEOUT;
    }
    Ok(settings)
}
