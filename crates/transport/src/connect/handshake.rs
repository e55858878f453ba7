//! Both ends of a connection prove that they have the job's key, without sending it.
//!
//! ```text
//! listener:  magic, nonce
//! caller:    nonce, purpose, whether to encrypt, key message, MAC("caller", all before the key message)
//! listener:  verdict, key message, MAC("listener", the same, verdict)
//! ```
//!
//! The caller proves first, so a stranger who connects gets nothing to guess the key against. Every message has a
//! fixed size, and is far smaller than a new socket's buffer. The [key messages](super::cipher) are zeros unless the
//! caller asks for encryption.

use std::io::{self, Read};

use socket2::Socket;
use tutti_sys::random;

use super::cipher::{KEY_MESSAGE, KeyExchange};
use super::connection::Connection;

/// The last byte is the version of this protocol.
const MAGIC: [u8; 8] = *b"tutti\0\0\x03";
const NONCE: usize = 16;
const MAC: usize = 32;
const PURPOSE: usize = 28;
/// The caller's nonce, the purpose, and whether to encrypt.
const CLAIM: usize = NONCE + PURPOSE + 1;

/// What all ranks of a job share.
pub type Key = [u8; 32];
/// What a connection is for, in the caller's words.
pub type Purpose = [u8; PURPOSE];

/// What a caller needs.
#[derive(Clone, Copy)]
pub struct Credentials {
    pub key: Key,
    pub encrypts: bool,
}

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
    /// The listener's nonce, and the caller's claim.
    transcript: [u8; NONCE + CLAIM],
    key_exchange: Option<KeyExchange>,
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
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
}

/// The error of a caller that finds nobody of its job at an address. A firewall may say so too.
pub fn was_refused(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionRefused || is_wrong_key(error)
}

/// The error of a caller that cannot reach a host just now.
pub fn is_outage(error: &io::Error) -> bool {
    use io::ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    matches!(error.kind(), AddrNotAvailable | HostUnreachable | NetworkDown | NetworkUnreachable | TimedOut)
}

impl Handshake {
    fn new(socket: Socket, key: Key, awaiting: Awaiting) -> io::Result<Self> {
        let transcript = random().map_err(io::Error::other)?;
        Ok(Self { socket, key, awaiting, transcript, key_exchange: None, received: Vec::new() })
    }

    /// The listener's side.
    pub fn challenge(socket: Socket, key: Key) -> io::Result<Self> {
        let this = Self::new(socket, key, Awaiting::Proof)?;
        send(&this.socket, &[&MAGIC, &this.transcript[..NONCE]])?;
        Ok(this)
    }

    /// The caller's side, on a socket that may still be connecting.
    pub fn call(socket: Socket, credentials: Credentials, purpose: Purpose) -> io::Result<Self> {
        let mut this = Self::new(socket, credentials.key, Awaiting::Challenge)?;
        this.transcript[2 * NONCE..].copy_from_slice(&[&purpose[..], &[credentials.encrypts.into()]].concat());
        Ok(this)
    }

    /// Starts to exchange keys, if the transcript asks for that.
    fn start_key_exchange(&mut self, is_caller: bool) -> io::Result<()> {
        if self.transcript.ends_with(&[1]) {
            self.key_exchange = Some(KeyExchange::new(&self.key, &self.transcript, is_caller)?);
        }
        Ok(())
    }

    fn write_key_message(&mut self) -> io::Result<[u8; KEY_MESSAGE]> {
        self.key_exchange.as_mut().map_or(Ok([0; KEY_MESSAGE]), KeyExchange::write)
    }

    fn read_key_message(&mut self, message: &[u8]) -> io::Result<()> {
        self.key_exchange.as_mut().map_or(Ok(()), |exchange| exchange.read(message))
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
            Awaiting::Proof => CLAIM + KEY_MESSAGE + MAC,
            Awaiting::Verdict => 1 + KEY_MESSAGE + MAC,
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
                self.start_key_exchange(true)?;
                let key_message = self.write_key_message()?;
                send(&self.socket, &[&self.transcript[NONCE..], &key_message, self.mac(b"caller").as_bytes()])?;
                self.awaiting = Awaiting::Verdict;
                Ok(None)
            }
            Awaiting::Proof => {
                let (claim, rest) = message.split_at(CLAIM);
                let (key_message, mac) = rest.split_at(KEY_MESSAGE);
                self.transcript[NONCE..].copy_from_slice(claim);
                // This comparison takes constant time.
                if self.mac(b"caller") != *mac {
                    send(&self.socket, &[&[WRONG_KEY; 1 + KEY_MESSAGE + MAC]])?;
                    return Err(wrong_key());
                }
                self.start_key_exchange(false)?;
                self.read_key_message(key_message)?;
                Ok(claim[NONCE..].first_chunk().copied().map(Outcome::Called))
            }
            Awaiting::Verdict if self.listeners_mac(message[0]) == message[1 + KEY_MESSAGE..] => {
                self.read_key_message(&message[1..][..KEY_MESSAGE])?;
                Ok(Some(Outcome::Answered(message[0])))
            }
            Awaiting::Verdict => Err(wrong_key()),
        }
    }

    /// Ends the listener's side.
    pub fn answer(mut self, verdict: u8) -> io::Result<Connection> {
        let key_message = self.write_key_message()?;
        send(&self.socket, &[&[verdict], &key_message, self.listeners_mac(verdict).as_bytes()])?;
        self.finish()
    }

    /// Ends the caller's side, once it has the verdict.
    pub fn finish(self) -> io::Result<Connection> {
        Ok(Connection::new(self.socket, self.key_exchange.map(KeyExchange::finish).transpose()?))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use socket2::{Domain, Type};

    use super::*;

    fn pair() -> (Socket, Socket) {
        Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap()
    }

    fn plain(key: Key) -> Credentials {
        Credentials { key, encrypts: false }
    }

    /// The caller's end and the listener's.
    pub fn connected(encrypts: bool) -> [Connection; 2] {
        let (near, far) = pair();
        let mut listener = Handshake::challenge(near, [1; 32]).unwrap();
        let mut caller = Handshake::call(far, Credentials { key: [1; 32], encrypts }, [0; _]).unwrap();
        caller.advance().unwrap();
        listener.advance().unwrap();
        let accepted = listener.answer(0).unwrap();
        caller.advance().unwrap();
        [caller.finish().unwrap(), accepted]
    }

    #[test]
    fn encrypted_bytes_cannot_be_read_changed_or_repeated_on_the_way() {
        let changes: [fn(Vec<u8>) -> Vec<u8>; 2] = [
            |mut record| {
                record[9] ^= 1;
                record
            },
            |record| record.repeat(2),
        ];
        for change in changes {
            let [mut sender, mut receiver] = connected(true);
            assert_eq!(sender.write(&[], &[b'x'; 100]).unwrap(), 100);
            let record = drain(&receiver.socket);
            assert!(record.len() > 100 && !record.windows(4).any(|bytes| bytes == b"xxxx"));
            send(&sender.socket, &[&change(record)]).unwrap();
            let error = (0..2).find_map(|_| receiver.read(&mut [std::mem::MaybeUninit::uninit(); 100]).err());
            assert!(error.unwrap().to_string().contains("was changed on the way"));
        }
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
            let mut caller = Handshake::call(far, plain(key), [7; _]).unwrap();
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
        let mut caller = Handshake::call(far, plain([9; 32]), [0; _]).unwrap();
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
            let mut end = if role == 0 { Handshake::challenge(near, [1; 32]) } else { Handshake::call(near, plain([1; 32]), [0; _]) }.unwrap();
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
