//! Both ends of a connection prove that they have the job's key, without sending it.
//!
//! ```text
//! listener:  magic, nonce
//! caller:    nonce, purpose, MAC("caller", both nonces, purpose)
//! listener:  verdict, MAC("listener", both nonces, purpose, verdict)
//! ```
//!
//! The caller proves first, so a stranger who connects gets nothing to guess the key against. Every message has a
//! fixed size, and is far smaller than a new socket's buffer.

use std::io::{self, Read};

use socket2::Socket;
use tutti_sys::random;

/// The last byte is the version of this protocol.
const MAGIC: [u8; 8] = *b"tutti\0\0\x02";
const NONCE: usize = 16;
const MAC: usize = 32;
const PURPOSE: usize = 24;

/// What all ranks of a job share.
pub type Key = [u8; 32];
/// What a connection is for, in the caller's words.
pub type Purpose = [u8; PURPOSE];

/// How often a caller that was dropped calls again.
pub const REDIALS: u8 = 5;

/// The verdict on a caller that has another key. All others are the listener's to define.
const WRONG_KEY: u8 = 0xff;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaiting {
    Challenge,
    Proof,
    Verdict,
}

/// A connection that is being checked.
pub struct Handshake {
    pub socket: Socket,
    key: Key,
    awaiting: Awaiting,
    /// The listener's nonce, the caller's, and the purpose.
    transcript: [u8; 2 * NONCE + PURPOSE],
    received: Vec<u8>,
}

/// How a handshake has ended.
pub enum Outcome {
    /// The caller has the key, and waits for [`Handshake::answer`].
    Called(Purpose),
    /// The listener has the key, and gave this verdict.
    Answered(u8),
}

fn send(socket: &Socket, parts: &[&[u8]]) -> io::Result<()> {
    socket.send_with_flags(&parts.concat(), libc::MSG_NOSIGNAL).map(drop)
}

/// The error of a caller whose key is not the listener's.
pub fn is_wrong_key(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none()
}

/// The error of a caller that a listener took for a silent stranger, and that should call again.
pub fn was_dropped(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe)
}

impl Handshake {
    fn new(socket: Socket, key: Key, awaiting: Awaiting) -> io::Result<Self> {
        Ok(Self { socket, key, awaiting, transcript: random().map_err(io::Error::other)?, received: Vec::new() })
    }

    /// The listener's side.
    pub fn challenge(socket: Socket, key: Key) -> io::Result<Self> {
        let this = Self::new(socket, key, Awaiting::Proof)?;
        send(&this.socket, &[&MAGIC, &this.transcript[..NONCE]])?;
        Ok(this)
    }

    /// The caller's side, on a socket that may still be connecting.
    pub fn call(socket: Socket, key: Key, purpose: Purpose) -> io::Result<Self> {
        let mut this = Self::new(socket, key, Awaiting::Challenge)?;
        this.transcript[2 * NONCE..].copy_from_slice(&purpose);
        Ok(this)
    }

    fn mac(&self, role: &[u8]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.key).update(&self.transcript).update(role).finalize()
    }

    fn listeners_mac(&self, verdict: u8) -> blake3::Hash {
        self.mac(&[b"listener", &[verdict][..]].concat())
    }

    /// Reads what has come, and no more than belongs to the handshake.
    pub fn advance(&mut self) -> io::Result<Option<Outcome>> {
        let wanted = match self.awaiting {
            Awaiting::Challenge => MAGIC.len() + NONCE,
            Awaiting::Proof => NONCE + PURPOSE + MAC,
            Awaiting::Verdict => 1 + MAC,
        };
        match (&self.socket).take((wanted - self.received.len()) as u64).read_to_end(&mut self.received) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Ok(_) if self.received.len() < wanted => {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection"));
            }
            other => other?,
        };
        let message = std::mem::take(&mut self.received);
        let wrong_key = || {
            io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another job, or has another TUTTI_SECRET")
        };
        match self.awaiting {
            Awaiting::Challenge => {
                let foreign =
                    || io::Error::new(io::ErrorKind::InvalidData, "what listens there is not this version of Tutti");
                self.transcript[..NONCE].copy_from_slice(message.strip_prefix(&MAGIC).ok_or_else(foreign)?);
                send(&self.socket, &[&self.transcript[NONCE..], self.mac(b"caller").as_bytes()])?;
                self.awaiting = Awaiting::Verdict;
                Ok(None)
            }
            Awaiting::Proof => {
                let (said, mac) = message.split_at(NONCE + PURPOSE);
                self.transcript[NONCE..].copy_from_slice(said);
                // This comparison takes constant time.
                if self.mac(b"caller") != *mac {
                    send(&self.socket, &[&[WRONG_KEY; 1 + MAC]])?;
                    return Err(wrong_key());
                }
                Ok(said.last_chunk().copied().map(Outcome::Called))
            }
            Awaiting::Verdict if self.listeners_mac(message[0]) == message[1..] => {
                Ok(Some(Outcome::Answered(message[0])))
            }
            Awaiting::Verdict => Err(wrong_key()),
        }
    }

    /// Ends the listener's side.
    pub fn answer(self, verdict: u8) -> io::Result<Socket> {
        send(&self.socket, &[&[verdict], self.listeners_mac(verdict).as_bytes()]).map(|()| self.socket)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use socket2::{Domain, Type};

    use super::*;

    fn pair() -> (Socket, Socket) {
        Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap()
    }

    fn drain(mut socket: &Socket) -> Vec<u8> {
        let mut bytes = Vec::new();
        socket.read_to_end(&mut bytes).unwrap_err();
        bytes
    }

    #[test]
    fn both_ends_need_the_key() {
        for (key, admitted) in [([1; 32], true), ([2; 32], false)] {
            let (near, far) = pair();
            let mut listener = Handshake::challenge(near, [1; 32]).unwrap();
            let mut caller = Handshake::call(far, key, [7; 24]).unwrap();
            assert!(caller.advance().unwrap().is_none());
            if admitted {
                assert!(matches!(listener.advance(), Ok(Some(Outcome::Called([7, .., 7])))));
                let _open = listener.answer(3).unwrap();
                assert!(matches!(caller.advance(), Ok(Some(Outcome::Answered(3)))));
            } else {
                assert!([listener.advance(), caller.advance()].iter().all(|it| it.as_ref().is_err_and(is_wrong_key)));
            }
        }
    }

    #[test]
    fn a_proof_holds_no_key_and_serves_only_its_own_challenge() {
        let (first, first_far) = pair();
        let (second, second_far) = pair();
        let (tap, far) = pair();
        let mut listeners = [first, second].map(|socket| Handshake::challenge(socket, [9; 32]).unwrap());
        let mut caller = Handshake::call(far, [9; 32], [0; 24]).unwrap();
        send(&tap, &[&drain(&first_far)]).unwrap();
        caller.advance().unwrap();
        let proof = drain(&tap);
        assert!(!proof.windows(4).any(|bytes| bytes == [9; 4]));
        [&first_far, &second_far].into_iter().for_each(|far| send(far, &[&proof]).unwrap());
        assert_eq!(listeners.each_mut().map(|listener| listener.advance().is_ok()), [true, false]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn junk_gets_past_neither_end(parts in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..60), 0..6), role in 0..3) {
            let (near, far) = pair();
            let mut end = if role == 0 { Handshake::challenge(near, [1; 32]) } else { Handshake::call(near, [1; 32], [0; 24]) }.unwrap();
            let opening = if role == 2 { MAGIC.to_vec() } else { vec![0] };
            for part in [opening].iter().chain(&parts) {
                send(&far, &[part]).unwrap();
                match end.advance() {
                    Ok(outcome) => prop_assert!(outcome.is_none()),
                    Err(_) => break,
                }
            }
        }
    }
}
