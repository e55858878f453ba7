//! The trace file: Chrome's JSON array, which may lack its closing bracket, so that any process can add to it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use tutti_settings::Settings;
use tutti_sys::error::{Error, ErrorKind, Result};

/// The first line, with the version of what follows. Every other line is one event and a comma.
pub const HEAD: &str = "[{\"ph\":\"M\",\"name\":\"tutti_trace\",\"pid\":0,\"args\":{\"version\":1}},\n";
/// How long to wait for another writer, which may have been stopped.
const TIME_LIMIT: Duration = Duration::from_millis(100);

/// Adds `lines`. The file is open only meanwhile, so that communicators hold no descriptor for it.
pub fn append(path: &Path, lines: &str) -> io::Result<()> {
    // Without blocking, in case it is a pipe.
    let mut file = File::options().read(true).append(true).create(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    // On a network file system only a lock makes appending safe.
    let deadline = Instant::now() + TIME_LIMIT;
    while matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut head = Vec::new();
    (&file).take(HEAD.len() as u64).read_to_end(&mut head)?;
    if !HEAD.as_bytes().starts_with(&head) {
        return Err(io::Error::other("it holds something other than a trace of this version"));
    }
    // Without the lock, an unfinished line may be one that another process is writing.
    let is_alone = !matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock));
    let is_empty = if is_alone { drop_unfinished_line(&file)? == 0 } else { head.is_empty() };
    let written = file.write_all([if is_empty { HEAD } else { "" }, lines].concat().as_bytes());
    if written.is_err() && is_alone {
        drop_unfinished_line(&file)?;
    }
    // A forked child may have a copy, so closing might not do.
    let _ = file.unlock();
    written
}

/// Cuts off what a full disk or a kill has left of an event. Returns the file's length.
fn drop_unfinished_line(file: &File) -> io::Result<u64> {
    let whole = file.metadata()?.len();
    let mut block = [0; 4096];
    let mut len = whole;
    while len > 0 {
        let start = len.saturating_sub(block.len() as u64);
        let block = &mut block[..(len - start) as usize];
        file.read_exact_at(block, start)?;
        let newline = block.iter().rposition(|&byte| byte == b'\n');
        len = start + newline.map_or(0, |at| at as u64 + 1);
        if newline.is_some() {
            break;
        }
    }
    if len < whole {
        file.set_len(len)?;
    }
    Ok(len)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unfinished_line_is_dropped_before_anything_is_added() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let long = format!("{HEAD}1,\n{}", "x".repeat(9000));
        for (left, kept) in [(&HEAD[..9], ""), (HEAD, ""), (&long, "1,\n")] {
            std::fs::write(file.path(), left).unwrap();
            append(file.path(), "2,\n").unwrap();
            assert_eq!(std::fs::read_to_string(file.path()).unwrap(), format!("{HEAD}{kept}2,\n"));
        }
    }
}
