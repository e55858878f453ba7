//! Unix sockets that keep message boundaries, leave no file, and talk only to the same user.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Longer messages are cut, and then fail to decode.
const MAX_MESSAGE: usize = 128 << 10;
const MAX_FILES: usize = 3;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A socket that never blocks.
pub struct Socket(OwnedFd);

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Socket {
    fn open(name: &str) -> io::Result<(Self, SocketAddrUnix)> {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok((Self(socket), SocketAddrUnix::new_abstract_name(format!("tutti/{name}").as_bytes())?))
    }

    /// Listens under `name`, unless somebody does already.
    pub fn listen(name: &str) -> io::Result<Option<Self>> {
        let (socket, address) = Self::open(name)?;
        match net::bind(&socket, &address) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            other => other?,
        }
        net::listen(&socket, 4096)?;
        Ok(Some(socket))
    }

    /// Connects to `name`, if a process of this user listens there and has room.
    pub fn connect(name: &str) -> io::Result<Option<Self>> {
        let (socket, address) = Self::open(name)?;
        match net::connect(&socket, &address) {
            Err(Errno::CONNREFUSED | Errno::AGAIN) => return Ok(None),
            other => other?,
        }
        socket.if_same_user()
    }

    /// The next waiting connection, if there is one and it is this user's.
    pub fn accept(&self) -> io::Result<Option<Self>> {
        match net::accept_with(self, FLAGS) {
            Err(Errno::AGAIN | Errno::CONNABORTED) => Ok(None),
            other => Self(other?).if_same_user(),
        }
    }

    /// Refuses connections from now on, even if a forked child has a copy of the socket.
    pub fn close(self) {
        let _ = net::shutdown(&self, net::Shutdown::Both);
    }

    fn if_same_user(self) -> io::Result<Option<Self>> {
        Ok((self.credentials()?.uid == rustix::process::geteuid().as_raw()).then_some(self))
    }

    /// The other end's process and user. The process is zero if it is outside this one's PID namespace.
    pub fn credentials(&self) -> io::Result<libc::ucred> {
        use std::os::fd::AsRawFd;
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes. The wrapper in rustix cannot hold a zero process id.
        let status = unsafe {
            libc::getsockopt(self.0.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
        };
        if status == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
    }

    pub fn send(&self, message: &impl Serialize, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            attached.push(SendAncillaryMessage::ScmRights(files));
        }
        net::sendmsg(self, &[IoSlice::new(&bytes)], &mut attached, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The next message and the files that came with it. Fails with `TimedOut` at the deadline.
    pub fn receive<T: DeserializeOwned>(&self, deadline: Instant) -> io::Result<(T, Vec<OwnedFd>)> {
        if readable([self], deadline)?.is_empty() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let mut bytes = vec![0; MAX_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        let got = net::recvmsg(self, &mut [IoSliceMut::new(&mut bytes)], &mut attached, RecvFlags::CMSG_CLOEXEC)?;
        let mut files = Vec::new();
        for message in attached.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received);
            }
        }
        if got.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        if got.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok((postcard::from_bytes(&bytes[..got.bytes]).map_err(io::Error::other)?, files))
    }
}

/// The positions of the sockets that have something to read or have closed; none if the deadline came first.
pub fn readable<'a>(sockets: impl IntoIterator<Item = &'a Socket>, deadline: Instant) -> io::Result<Vec<usize>> {
    let mut watched: Vec<_> = sockets.into_iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    rustix::io::retry_on_intr(|| {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        poll(&mut watched, left.as_ref())
    })?;
    Ok((0..watched.len()).filter(|&at| !watched[at].revents().is_empty()).collect())
}
