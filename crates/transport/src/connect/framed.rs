//! Typed messages on a connection. Each is its length in four bytes, and then its value in postcard's encoding.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::{Connection, would_block};

const LENGTH: usize = 4;
/// The least and the most bytes to ask the kernel for. Memory thus grows with what has come, not with what is claimed.
const READS: [usize; 2] = [1 << 10, 1 << 20];

/// A connection with the messages that are partly sent or received. No method blocks.
pub struct Framed {
    pub connection: Connection,
    inbound: Vec<u8>,
    outbound: Vec<u8>,
    /// How much of `outbound` has gone.
    sent: usize,
}

impl AsFd for Framed {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}

impl Framed {
    pub fn new(connection: Connection) -> Self {
        Self { connection, inbound: Vec::new(), outbound: Vec::new(), sent: 0 }
    }

    /// Keeps `message` for [`Self::flush`].
    pub fn queue(&mut self, message: &impl Serialize) {
        let start = self.outbound.len() + LENGTH;
        self.outbound.resize(start, 0);
        self.outbound = postcard::to_extend(message, std::mem::take(&mut self.outbound)).expect("plain values encode");
        // The receiver refuses a length that is cut short like this.
        let length = u32::try_from(self.outbound.len() - start).unwrap_or(u32::MAX);
        self.outbound[start - LENGTH..start].copy_from_slice(&length.to_le_bytes());
    }

    pub fn has_unsent(&self) -> bool {
        !self.outbound.is_empty() || self.connection.has_unsent()
    }

    /// Hands the kernel what it takes, and says whether that was all.
    pub fn flush(&mut self) -> io::Result<bool> {
        let mut write = || {
            while self.sent < self.outbound.len() {
                self.sent += self.connection.write(&self.outbound[self.sent..], &[])?;
            }
            self.outbound = Vec::new();
            self.sent = 0;
            self.connection.flush()
        };
        match write() {
            Err(error) if would_block(&error) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// The next message, if all of it has come. It may be at most `limit` bytes long. If the other end has closed in
    /// order, the error is `UnexpectedEof`.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<Option<T>> {
        loop {
            let length = self.inbound.first_chunk().map_or(0, |&length| u32::from_le_bytes(length) as usize);
            if length > limit {
                let cause = format!("a message of {length} bytes is past the limit of {limit}");
                return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
            }
            if let Some(bytes) = self.inbound.get(LENGTH..LENGTH + length) {
                let message = postcard::from_bytes(bytes);
                self.inbound.drain(..LENGTH + length);
                self.inbound.shrink_to(2 * READS[0]);
                return message.map(Some).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error));
            }
            let wanted = (LENGTH + length - self.inbound.len()).clamp(READS[0], READS[1]);
            self.inbound.reserve(wanted);
            match self.connection.read(&mut self.inbound.spare_capacity_mut()[..wanted]) {
                Ok(0) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection")),
                // SAFETY: the connection has written that many bytes.
                Ok(bytes) => unsafe { self.inbound.set_len(self.inbound.len() + bytes) },
                Err(error) if would_block(&error) => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }

    /// What to sleep on, after [`Self::flush`], and after [`Self::receive`] has found nothing.
    pub fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(self, if self.has_unsent() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::connect::handshake::tests::connected;

    fn receive(claimed: u32, bytes: &[u8]) -> io::Result<Option<Vec<String>>> {
        let [near, mut far] = Connection::pair().unwrap();
        far.write(&claimed.to_le_bytes(), bytes).unwrap();
        drop(far);
        Framed::new(near).receive(1000)
    }

    #[test]
    fn lengths_are_bounded_before_anything_is_allocated() {
        assert!(receive(u32::MAX, &[]).unwrap_err().to_string().contains("past the limit"));
        // A list that claims 2^56 entries.
        let endless = [0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 1];
        assert_eq!(receive(9, &endless).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn messages_of_any_size_arrive_whole_with_and_without_encryption() {
        for encrypts in [false, true] {
            let [mut sender, mut receiver] = connected(encrypts).map(Framed::new);
            let messages = [0, 1, 70_000, 5, 3_000_000].map(|bytes| Vec::from_iter((0..bytes).map(|at| at as u8)));
            messages.iter().for_each(|message| sender.queue(message));
            let mut received = Vec::<Vec<u8>>::new();
            while received.len() < messages.len() {
                sender.flush().unwrap();
                received.extend(receiver.receive(4_000_000).unwrap());
            }
            assert!(received == messages && !sender.has_unsent());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: prop::test_runner::RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn junk_is_an_error_or_no_larger_than_it_came(junk in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..200), extra in 0..2u32) {
            if let Ok(texts) = receive(junk.len() as u32 + extra, &junk) {
                prop_assert!(extra == 0 && texts.is_some_and(|texts| texts.len() <= junk.len()));
            }
        }
    }
}
