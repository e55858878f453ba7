//! A stream socket whose reads and writes end at a deadline.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::deadline::Deadline;
use crate::error::{Error, Result};

/// It sets no flag or option on the socket, which an MPI may share.
pub struct Channel {
    pub socket: OwnedFd,
    pub deadline: Deadline,
}

impl Channel {
    /// Connects to a server that is already listening, as a launcher's is before its ranks start.
    pub fn connect(address: impl ToSocketAddrs, deadline: Deadline) -> Result<Self> {
        let addresses: Vec<_> = address.to_socket_addrs()?.collect();
        let mut failure = Error::new("the name has no address");
        for (tried, address) in addresses.iter().enumerate() {
            // An address that swallows packets must leave time for the rest.
            let share = deadline.left() / (addresses.len() - tried) as u32;
            match TcpStream::connect_timeout(address, share.max(Duration::from_millis(1))) {
                Ok(stream) => {
                    stream.set_nodelay(true)?;
                    return Ok(Self { socket: stream.into(), deadline });
                }
                Err(error) => failure = Error::from(error).within(format_args!("cannot connect to {address}")),
            }
        }
        Err(failure)
    }

    fn when_ready(&self, event: PollFlags, mut call: impl FnMut() -> rustix::io::Result<usize>) -> io::Result<usize> {
        loop {
            match call() {
                Err(Errno::AGAIN | Errno::INTR) => {}
                outcome => return Ok(outcome?),
            }
            let left = self.deadline.left();
            if left.is_zero() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            match poll(&mut [PollFd::new(&self.socket, event)], Timespec::try_from(left).ok().as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Read for Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, || recv(&self.socket, &mut *buffer, RecvFlags::DONTWAIT).map(|(read, _)| read))
    }
}

impl Write for Channel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, || send(&self.socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
impl Channel {
    /// A channel to a server that says `replies` and no more, and the server's end, which must outlive it.
    pub fn replaying(replies: &[u8]) -> (Self, std::os::unix::net::UnixStream) {
        let (own, mut server) = std::os::unix::net::UnixStream::pair().unwrap();
        server.write_all(replies).unwrap();
        server.shutdown(std::net::Shutdown::Write).unwrap();
        (Self { socket: own.into(), deadline: Deadline::after(Duration::from_secs(60)) }, server)
    }
}
