//! Lets an MPI start after Tutti under Slurm, which never answers a connection's second `init`.
//!
//! `PMI_FD` is given to a new socket. A thread at its other end answers the MPI's `init`, and passes everything after
//! that on unread.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use super::client::{Line, read_line};
use super::{PMI_2_REMEDY, socket};
use crate::deadline::spawn;
use crate::error::Result;

pub fn interpose(descriptor: RawFd, launcher: OwnedFd) -> Result<()> {
    let (near, far) = UnixStream::pair()?;
    // However the relay ends, the MPI sees its connection close, and reports that.
    spawn(move || _ = relay(far, launcher.into()))?;
    socket::replace(descriptor, near.into())
}

fn relay(mut mpi: UnixStream, mut launcher: UnixStream) -> Result<()> {
    let first = read_line(&mut mpi)?;
    if !is_version_1_init(&first) {
        // The MPI's own message could not name the cause.
        return Ok(writeln!(io::stderr(), "tutti: {PMI_2_REMEDY}")?);
    }
    mpi.write_all(b"cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1\n")?;
    let mut replies = launcher.try_clone()?;
    let mut reader = mpi.try_clone()?;
    spawn(move || {
        _ = io::copy(&mut replies, &mut reader);
        _ = reader.shutdown(Shutdown::Both);
    })?;
    Ok(io::copy(&mut mpi, &mut launcher).map(drop)?)
}

fn is_version_1_init(line: &Line) -> bool {
    line.field("cmd") == Some("init") && line.field("pmi_version") == Some("1")
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn pmi_2_is_turned_away_before_it_reaches_the_launcher() {
        let (mut mpi, far) = UnixStream::pair().unwrap();
        let (near, mut launcher) = UnixStream::pair().unwrap();
        mpi.write_all(b"cmd=init pmi_version=2 pmi_subversion=0\n").unwrap();
        relay(far, near).unwrap();
        assert_eq!((mpi.read(&mut [0]).unwrap(), launcher.read(&mut [0]).unwrap()), (0, 0));
    }
}
