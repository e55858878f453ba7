//! One stream of bytes each way, striped across the rails.
//!
//! Byte `n` travels on rail `n / STRIPE % rails`. Both ends go through the stripes in order, and the kernel's buffers
//! keep all rails busy meanwhile, so nothing needs numbering or reordering.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::AsRawFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::Socket;
use tutti_sys::poll::Interest;

/// Well under a socket's smallest buffer, and large enough that a system call costs little beside the copy.
const STRIPE: u64 = 64 << 10;

/// The sockets of one link, which never block.
pub struct Stream {
    pub sockets: Vec<Socket>,
    written: u64,
    read: u64,
    /// What the last attempts would have blocked on.
    pub blocked: Interest,
}

impl Stream {
    pub fn new() -> Self {
        Self { sockets: Vec::new(), written: 0, read: 0, blocked: Interest::empty() }
    }

    /// The rail of byte `position`, and how many bytes from there on share it.
    fn stripe(&self, position: u64) -> (usize, usize) {
        match self.sockets.len() as u64 {
            1 => (0, usize::MAX),
            rails => ((position / STRIPE % rails) as usize, (STRIPE - position % STRIPE) as usize),
        }
    }

    fn unless_blocked(&mut self, result: rustix::io::Result<usize>, event: Interest) -> io::Result<usize> {
        if let Err(Errno::AGAIN | Errno::INTR) = result {
            self.blocked |= event;
            return Ok(0);
        }
        Ok(result?)
    }

    /// Writes as much of `first` and then `second` as the kernel takes.
    pub fn write(&mut self, first: &[u8], second: &[u8]) -> io::Result<usize> {
        let (rail, room) = self.stripe(self.written);
        let first = &first[..first.len().min(room)];
        let second = &second[..second.len().min(room - first.len())];
        let result = if first.is_empty() || second.is_empty() {
            rustix::net::send(&self.sockets[rail], if first.is_empty() { second } else { first }, SendFlags::NOSIGNAL)
        } else {
            let parts = [IoSlice::new(first), IoSlice::new(second)];
            rustix::net::sendmsg(&self.sockets[rail], &parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
        };
        self.unless_blocked(result, Interest::OUT).inspect(|&bytes| self.written += bytes as u64)
    }

    /// Reads what has come into `room`, which is not empty.
    pub fn read(&mut self, room: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let (rail, most) = self.stripe(self.read);
        let len = room.len().min(most);
        let result =
            rustix::net::recv(&self.sockets[rail], &mut room[..len], RecvFlags::empty()).map(|(_, bytes)| bytes);
        if result == Ok(0) {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it has died, failed or left"));
        }
        self.unless_blocked(result, Interest::IN).inspect(|&bytes| self.read += bytes as u64)
    }

    /// The sockets to sleep on, and for what.
    pub fn awaited(&self) -> impl Iterator<Item = (&Socket, Interest)> {
        self.sockets.iter().enumerate().filter_map(|(rail, socket)| {
            let on = |event: Interest, position| {
                if self.stripe(position).0 == rail { self.blocked & event } else { Interest::empty() }
            };
            Some((socket, on(Interest::IN, self.read) | on(Interest::OUT, self.written)))
                .filter(|(_, events)| !events.is_empty())
        })
    }

    /// Whether what was written has reached the peer's host, or never will. Closing a socket to which the peer still
    /// writes would reset it, and lose whatever had not left.
    pub fn is_acknowledged(&self) -> bool {
        self.sockets.iter().all(|socket| {
            let mut bytes: libc::c_int = 0;
            // SAFETY: this request writes one integer.
            unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
            bytes == 0 || socket.peer_addr().is_err()
        })
    }

    pub fn close(&self) {
        // A child between `fork` and `exec` may have a copy, which would keep the peer from seeing the end.
        self.sockets.iter().for_each(|socket| _ = socket.shutdown(Shutdown::Write));
    }
}
