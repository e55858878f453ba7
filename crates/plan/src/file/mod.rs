//! Schedules as files: Tutti's own text format, and MSCCL's XML.
//!
//! ```
//! use tutti_plan::{Algorithm, Collective, Task, file};
//!
//! let task = Task { collective: Collective::Allreduce, ranks: 4, rank: 0, root: 0 };
//! let ring = Algorithm::named("ring").unwrap();
//! let text = file::write(&task, |task| ring.schedule(task))?;
//! assert_eq!(file::read(&text)?.proof().hops, 6);
//! # Ok::<(), file::BadFile>(())
//! ```

mod error;
mod limits;
mod msccl;
mod spans;
mod text;

pub use error::BadFile;
pub use limits::{MAX_BYTES, MAX_RANKS};
pub use text::write;

use crate::Proved;

/// Reads the text of a file in either format, and proves its schedules.
///
/// # Errors
///
/// If the text is malformed or past a limit, or the schedules have a flaw.
pub fn read(source: &str) -> Result<Proved, BadFile> {
    limits::check_bytes(source.len()).map_err(BadFile::anywhere)?;
    if source.trim_start().starts_with('<') { msccl::import(source) } else { text::read(source) }
}
