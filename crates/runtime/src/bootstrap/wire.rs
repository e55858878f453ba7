//! Messages on a connection to the bootstrap, after both ends have proved the key.

use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::event::PollFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;
use tutti_sys::poll::ready;

/// The longest message that does not grow with the job.
pub const SMALL: usize = 256 << 10;

/// Each message is its length in four bytes, and then its value in postcard's encoding.
pub struct Wire(pub Socket);

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wire {
    /// This end's IP address, and whether the other end's is a different one.
    pub fn route(&self) -> Option<(IpAddr, bool)> {
        let [own, other] =
            [self.0.local_addr(), self.0.peer_addr()].map(|it| Some(it.ok()?.as_socket()?.ip().to_canonical()));
        Some((own?, own != other && !own?.is_loopback()))
    }

    /// Repeats `attempt` until it has moved `bytes`.
    fn patiently(
        &self,
        bytes: usize,
        event: PollFlags,
        deadline: Instant,
        mut attempt: impl FnMut(usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < bytes {
            match attempt(done) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(moved) => done += moved,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if ready([self], event, deadline)?.is_empty() => return Err(io::ErrorKind::TimedOut.into()),
                Err(_) => {}
            }
        }
        Ok(())
    }

    pub fn send(&self, message: &impl Serialize, deadline: Instant) -> io::Result<()> {
        let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let len = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
        bytes[..4].copy_from_slice(&len.to_le_bytes());
        self.patiently(bytes.len(), PollFlags::OUT, deadline, |done| {
            self.0.send_with_flags(&bytes[done..], libc::MSG_NOSIGNAL)
        })
    }

    fn fill(&self, room: &mut [u8], deadline: Instant) -> io::Result<()> {
        self.patiently(room.len(), PollFlags::IN, deadline, |done| (&self.0).read(&mut room[done..]))
    }

    /// The next message, which may be at most `limit` bytes long.
    pub fn receive<T: DeserializeOwned>(&self, limit: usize, deadline: Instant) -> io::Result<T> {
        let mut len = [0; 4];
        self.fill(&mut len, deadline)?;
        let len = u32::from_le_bytes(len) as usize;
        if len > limit {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("a message of {len} bytes is past the limit of {limit}"),
            ));
        }
        let mut bytes = vec![0; len];
        self.fill(&mut bytes, deadline)?;
        postcard::from_bytes(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use socket2::{Domain, Type};

    use super::super::messages::{Hello, PeerInfo, Table};
    use super::*;
    use tutti_sys::error::Report;

    fn receive<T: DeserializeOwned>(claimed: u32, bytes: &[u8]) -> io::Result<T> {
        let (intra_node, inter_node) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
        inter_node.send(&[&claimed.to_le_bytes(), bytes].concat()).unwrap();
        drop(inter_node);
        Wire(intra_node).receive(SMALL, Instant::now() + Duration::from_secs(60))
    }

    #[test]
    fn lengths_are_bounded_before_anything_is_allocated() {
        assert!(receive::<Hello>(u32::MAX, &[]).err().unwrap().to_string().contains("past the limit"));
        // A list that claims 2^56 entries.
        let endless = [0, 2, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 1];
        assert_eq!(receive::<Hello>(11, &endless).err().unwrap().kind(), io::ErrorKind::InvalidData);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: prop::test_runner::RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn junk_is_an_error_or_no_larger_than_it_came(junk in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..200), extra in 0..2u32) {
            let claimed = junk.len() as u32 + extra;
            let sizes = [
                receive::<Hello>(claimed, &junk).map(|hello| hello.shared_config.len()),
                receive::<Result<PeerInfo, Report>>(claimed, &junk).map(|peer_info| peer_info.map_or(0, |peer_info| peer_info.cpus.len())),
                receive::<Result<Table, Report>>(claimed, &junk).map(|table| table.map_or(0, |table| table.hosts.len())),
            ];
            prop_assert!(sizes.iter().flatten().all(|&size| extra == 0 && size <= junk.len()));
        }
    }
}
