//! The one type of connection, which serves start-up, the failure detector and data. No method blocks.

use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::{Socket, TcpKeepalive};

use super::cipher::Cipher;

/// Linux's `TCP_RTO_MAX_MS`, since 6.15.
const LONGEST_RETRANSMISSION_PAUSE: libc::c_int = 44;

/// A stream of bytes whose two ends have proved that they have the job's key.
pub struct Connection {
    pub socket: Socket,
    cipher: Option<Box<Cipher>>,
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Whether an attempt should be made again when the socket is ready.
pub fn would_block(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

fn send(socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(socket, bytes, SendFlags::NOSIGNAL)?)
}

impl Connection {
    pub(super) fn new(socket: Socket, cipher: Option<Box<Cipher>>) -> Self {
        Self { socket, cipher }
    }

    /// A connection within this process.
    pub fn pair() -> io::Result<[Self; 2]> {
        let (one, other) = Socket::pair(socket2::Domain::UNIX, socket2::Type::STREAM.nonblocking(), None)?;
        Ok([one, other].map(|socket| {
            tutti_sys::fork::keep_from_children(&socket);
            Self::new(socket, None)
        }))
    }

    /// Takes as much of `first` and then `second` as it can. With encryption it may keep some for [`Self::flush`].
    #[inline]
    pub fn write(&mut self, first: &[u8], second: &[u8]) -> io::Result<usize> {
        if self.cipher.is_some() {
            return self.write_encrypted(first, second);
        }
        if first.is_empty() || second.is_empty() {
            return send(&self.socket, if first.is_empty() { second } else { first });
        }
        let parts = [IoSlice::new(first), IoSlice::new(second)];
        Ok(rustix::net::sendmsg(&self.socket, &parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?)
    }

    fn write_encrypted(&mut self, first: &[u8], second: &[u8]) -> io::Result<usize> {
        self.flush()?;
        let cipher = self.cipher.as_mut().expect("the caller has looked");
        let mut taken = cipher.seal(first)?;
        if taken == first.len() {
            taken += cipher.seal(second)?;
        }
        match self.flush() {
            Err(error) if !would_block(&error) => Err(error),
            _ => Ok(taken),
        }
    }

    /// Whether some bytes that it has taken have yet to reach the kernel.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.cipher.as_ref().is_some_and(|cipher| cipher.has_unsent())
    }

    /// Hands those bytes to the kernel.
    pub fn flush(&mut self) -> io::Result<()> {
        self.cipher.as_mut().map_or(Ok(()), |cipher| cipher.flush(|bytes| send(&self.socket, bytes)))
    }

    /// Reads what has come into `room`, which is not empty. Zero means that the other end has closed in order.
    #[inline]
    pub fn read(&mut self, room: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        match &mut self.cipher {
            None => Ok(rustix::net::recv(&self.socket, room, RecvFlags::empty())?.1),
            Some(cipher) => cipher.open(room, |room| (&self.socket).read(room)),
        }
    }

    /// Whether what was written has reached the other host, or never will.
    pub fn is_acknowledged(&self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one integer.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        (bytes == 0 && !self.has_unsent()) || self.socket.peer_addr().is_err()
    }

    // The following only tune TCP. They are refused for a Unix socket, and by some emulators, which does no harm.

    /// Has the kernel probe the other host at this `interval` while the connection is idle.
    pub fn keep_alive(&self, interval: Duration) {
        // As many probes as Linux allows, so that an outage is for the failure detector to judge.
        let keepalive = TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(127);
        let _ = self.socket.set_tcp_keepalive(&keepalive);
    }

    /// Has the kernel end the connection once data or probes have gone unanswered for `limit`.
    pub fn give_up_after(&self, limit: Duration) {
        let _ = self.socket.set_tcp_user_timeout(Some(limit));
    }

    /// Has the kernel send lost data again every second, where it would wait ever longer. It must also be told when to
    /// [give up](Self::give_up_after), or it would do so after 15 tries.
    pub fn retransmit_every_second(&self) {
        let milliseconds: libc::c_int = 1000;
        let socket = self.socket.as_raw_fd();
        // SAFETY: the kernel reads one integer.
        unsafe {
            libc::setsockopt(
                socket,
                libc::IPPROTO_TCP,
                LONGEST_RETRANSMISSION_PAUSE,
                (&raw const milliseconds).cast(),
                4,
            )
        };
    }
}
