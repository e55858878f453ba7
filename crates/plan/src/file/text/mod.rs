//! Tutti's own format: a header, and then each rank's lanes, rounds and steps, one to a line.
//!
//! `docs/schedules.md` has the grammar.

mod body;
mod header;
mod step;
mod words;
mod write;

pub use write::write;

use super::error::{BadFile, lines};
use crate::Proved;
use body::Body;
use header::Header;
use words::Words;

pub(super) fn read(source: &str) -> Result<Proved, BadFile> {
    let numbered = (1..).zip(lines(source)).map(|(line, text)| (line, Words::new(text)));
    let mut lines = numbered.filter(|(_, words)| !words.is_empty()).peekable();
    let mut body = Body::new(Header::read(&mut lines)?);
    for (line, words) in lines {
        body.add(line, words).map_err(|cause| BadFile::at(line, cause))?;
    }
    body.prove()
}
