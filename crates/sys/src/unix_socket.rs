//! Unix sockets that never block, leave no file, and talk only to the same user.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::fork::keep_from_children;
use crate::poll::readable;

/// How many descriptors one process hands another.
const FILES: usize = 3;

fn open(name: &str, kind: Type) -> io::Result<(Socket, SockAddr)> {
    let socket = Socket::new(Domain::UNIX, kind.nonblocking(), None)?;
    keep_from_children(&socket);
    Ok((socket, SockAddr::unix(format!("\0tutti/{name}"))?))
}

/// Listens under `name`, unless somebody does already.
pub fn listen(name: &str, kind: Type) -> io::Result<Option<Socket>> {
    let (socket, address) = open(name, kind)?;
    match socket.bind(&address) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
        other => other.and_then(|()| socket.listen(i32::MAX)).map(|()| Some(socket)),
    }
}

/// Connects to `name`, if a process of this user listens there and has room.
pub fn connect(name: &str, kind: Type) -> io::Result<Option<Socket>> {
    let (socket, address) = open(name, kind)?;
    match socket.connect(&address) {
        Err(error) if matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::WouldBlock) => Ok(None),
        other => other.map(|()| Some(socket).filter(is_same_user)),
    }
}

/// Whether the process at the other end runs as this one's user.
pub fn is_same_user(socket: &Socket) -> bool {
    credentials(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

/// The other end's process and user. The process is zero if it is outside this one's PID namespace.
pub fn credentials(socket: &Socket) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes. The wrapper in rustix cannot hold a zero process id.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    if status == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}

/// Sends a word and descriptors, on a socket that keeps message boundaries.
pub fn send_files(socket: &Socket, word: usize, files: [BorrowedFd<'_>; FILES]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(socket, &[IoSlice::new(&word.to_ne_bytes())], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// What `send_files` sent.
pub fn receive_files(socket: &Socket, deadline: Instant) -> io::Result<(usize, [OwnedFd; FILES])> {
    if readable([socket], deadline)?.is_empty() {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let mut word = [0; _];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let got = net::recvmsg(socket, &mut [IoSliceMut::new(&mut word)], &mut attached, RecvFlags::CMSG_CLOEXEC)?;
    let files: Vec<_> = match attached.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => files.collect(),
        _ => Vec::new(),
    };
    let short = if got.flags.contains(ReturnFlags::CTRUNC) { libc::EMFILE } else { libc::ECONNRESET };
    Ok((usize::from_ne_bytes(word), files.try_into().map_err(|_| io::Error::from_raw_os_error(short))?))
}
