//! Why a file is refused.

use std::{error, fmt};

/// A file that cannot be read or written, or whose schedules are wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadFile {
    /// From 1, unless no one line is to blame.
    pub line: Option<usize>,
    /// The mistake in plain words, with the rank and the step if it has those.
    pub cause: String,
}

impl BadFile {
    pub(super) fn at(line: usize, cause: String) -> Self {
        Self { line: Some(line), cause }
    }

    pub(super) fn anywhere(cause: String) -> Self {
        Self { line: None, cause }
    }
}

impl fmt::Display for BadFile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(out, "line {line}: ")?;
        }
        out.write_str(&self.cause)
    }
}

impl error::Error for BadFile {}

/// The lines of a text, whether they end in LF, CR LF or CR.
pub(super) fn lines(source: &str) -> impl Iterator<Item = &str> {
    source.split('\n').flat_map(|line| line.strip_suffix('\r').unwrap_or(line).split('\r'))
}

/// A piece of a file as a message quotes it.
pub(super) fn quoted(text: &str) -> String {
    const MOST_CHARACTERS: usize = 40;
    let shown: String = text.chars().take(MOST_CHARACTERS).collect();
    if shown.len() < text.len() { format!("{shown:?}...") } else { format!("{shown:?}") }
}
