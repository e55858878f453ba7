//! The trace file: Chrome's JSON array, which may lack its closing bracket, so that any process can add to it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use tutti_settings::Settings;

use crate::error::{Error, ErrorKind, Result};

/// The first line, with the version of what follows. Every other line is one event and a comma.
const HEAD: &str = "[{\"ph\":\"M\",\"name\":\"tutti_trace\",\"pid\":0,\"args\":{\"version\":1}},\n";
/// How long to wait for another writer, which may have been stopped.
const PATIENCE: Duration = Duration::from_millis(100);

/// Adds `lines`. The file is open only meanwhile, so that communicators hold no descriptor for it.
pub fn append(path: &Path, lines: &str) -> io::Result<()> {
    // Without blocking, in case it is a pipe.
    let mut file = File::options().read(true).append(true).create(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    // On a network file system only a lock makes appending safe.
    let deadline = Instant::now() + PATIENCE;
    while matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut head = Vec::new();
    (&file).take(HEAD.len() as u64).read_to_end(&mut head)?;
    if !head.is_empty() && head != HEAD.as_bytes() {
        return Err(io::Error::other("it holds something other than a trace of this version"));
    }
    file.write_all([if head.is_empty() { HEAD } else { "" }, lines].concat().as_bytes())?;
    // A forked child may have a copy, so closing might not do.
    file.unlock().or(Ok(()))
}

/// Makes sure that the trace can be written, if there is to be one, and will be found if the program changes directory.
pub fn prepare(settings: &mut Settings) -> Result<()> {
    let Some(name) = &mut settings.trace else { return Ok(()) };
    let path = std::path::absolute(&name).and_then(|path| append(&path, "").map(|()| path));
    let refuse = |error| Error::new(ErrorKind::Setting, format!("cannot add to {name:?}, the TUTTI_TRACE: {error}"));
    if let Some(absolute) = path.map_err(refuse)?.to_str() {
        *name = absolute.into();
    }
    Ok(())
}
