//! Standard output and error, either of which may have been closed by whoever reads it.

use std::fmt;
use std::io::{self, ErrorKind, Write};

use crate::Result;

/// Of every JSON answer that is not a stored format with a version of its own.
const JSON_VERSION: u32 = 1;

/// Writes to standard output. Returns whether anybody still reads it, since `| head` is no failure.
pub fn print(text: &str) -> Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(format!("cannot write to standard output: {error}").into()),
    }
}

/// Writes one JSON object to standard output.
pub fn print_json(value: &serde_json::Value) -> Result<()> {
    print(&json_text(value)).map(drop)
}

/// One JSON object, with its version.
pub fn json_text(value: &serde_json::Value) -> String {
    let mut object = value.clone();
    if object.get("version").is_none() {
        object["version"] = JSON_VERSION.into();
    }
    format!("{object:#}\n")
}

/// Writes a line to standard error, in one piece so that the lines of several ranks stay apart.
pub fn tell(message: fmt::Arguments<'_>) {
    let _ = io::stderr().write_all(format!("tutti: {message}\n").as_bytes());
}
