//! Finds PMI's connection among the process's descriptors. What it returns is a duplicate, which stays valid
//! whatever an MPI does with the original.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::{fs, io};

use rustix::net::getpeername;
use rustix::net::sockopt::socket_peercred;
use rustix::process::getpid;

use crate::error::{Error, Result};

fn duplicate(descriptor: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call touches no memory, and fails if the number is not open.
    match unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

/// The socket that `PMI_FD` names. Once closed, its number may have gone to a file or socket of the program's, so
/// it must still look like the launcher's: one of a pair that another process made.
pub fn inherited(descriptor: RawFd) -> Result<OwnedFd> {
    let is_launchers = |socket: &UnixStream| {
        socket.local_addr().is_ok_and(|address| address.is_unnamed())
            && socket.peer_addr().is_ok_and(|address| address.is_unnamed())
            && !socket_peercred(socket).is_ok_and(|maker| maker.pid == getpid())
    };
    match duplicate(descriptor).map(UnixStream::from) {
        Ok(socket) if is_launchers(&socket) => Ok(socket.into()),
        Err(error) if error.raw_os_error() != Some(libc::EBADF) => Err(error.into()),
        _ => Err(Error::new(
            "the launcher's socket has been closed, by MPI_Finalize or by a program between the launcher and this \
             one: start Tutti before MPI ends, and let wrappers pass the descriptor on",
        )),
    }
}

/// Makes `descriptor`, which [`inherited`] has accepted, refer to `socket`.
pub fn replace(descriptor: RawFd, socket: OwnedFd) -> Result<()> {
    // SAFETY: the number belongs to whoever speaks PMI in this process, and stays open as a socket that speaks it.
    match unsafe { libc::dup2(socket.as_raw_fd(), descriptor) } {
        -1 => Err(io::Error::last_os_error().into()),
        _ => Ok(()),
    }
}

/// A connection to `address` that the process already has.
pub fn connected_to(address: &str) -> Result<Option<OwnedFd>> {
    let wanted: Vec<_> = address.to_socket_addrs()?.collect();
    let is_wanted = |socket: &OwnedFd| {
        let peer = getpeername(socket).ok().flatten().and_then(|peer| SocketAddr::try_from(peer).ok());
        peer.is_some_and(|peer| wanted.contains(&peer))
    };
    let entries = fs::read_dir("/proc/self/fd").map_err(|error| Error::from(error).within("/proc/self/fd"))?;
    // Only sockets are duplicated: closing the duplicate of a file would drop the program's locks on it.
    let is_socket =
        |entry: &fs::DirEntry| fs::read_link(entry.path()).is_ok_and(|to| to.to_string_lossy().starts_with("socket:"));
    let numbers = entries.flatten().filter(is_socket).filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(numbers.filter_map(|number| duplicate(number).ok()).find(is_wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_that_is_closed_or_the_programs_own_is_refused() {
        let file = fs::File::open("/dev/null").unwrap();
        let (socket, _peer) = UnixStream::pair().unwrap();
        for descriptor in [-1, RawFd::MAX, file.as_raw_fd(), socket.as_raw_fd()] {
            assert!(inherited(descriptor).unwrap_err().to_string().contains("has been closed"));
        }
    }
}
