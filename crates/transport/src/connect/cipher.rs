//! Encrypts a connection by the Noise protocol, as the `snow` crate implements it.
//!
//! The job's key is the pre-shared key, and each connection also exchanges fresh keys of its own. So traffic that was
//! recorded stays unreadable even if the secret is found out later. A *record* is a Noise message after its length in
//! two bytes.

use std::io;
use std::mem::MaybeUninit;

use snow::{Builder, HandshakeState, TransportState};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// The size of each of the two messages that exchange the keys.
pub const KEY_MESSAGE: usize = 48;
const TAG: usize = 16;
const LENGTH: usize = 2;
/// The most plain bytes in a record. The record then fits one of the kernel's 64 KiB packets.
const MOST_PLAIN: usize = 63 << 10;
const LONGEST_RECORD: usize = LENGTH + u16::MAX as usize;

fn tampered(_: snow::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its encrypted data was changed on the way")
}

/// One end of the exchange of keys.
pub struct KeyExchange(Box<HandshakeState>);

impl KeyExchange {
    /// Both ends must have the same `transcript`, which is all that they have said so far.
    pub fn new(key: &[u8; 32], transcript: &[u8], is_caller: bool) -> io::Result<Self> {
        let key = blake3::derive_key("tutti encryption", key);
        let build = || {
            let builder = Builder::new(PROTOCOL.parse()?).psk(0, &key)?.prologue(transcript)?;
            if is_caller { builder.build_initiator() } else { builder.build_responder() }
        };
        Ok(Self(Box::new(build().map_err(io::Error::other)?)))
    }

    pub fn write(&mut self) -> io::Result<[u8; KEY_MESSAGE]> {
        let mut message = [0; KEY_MESSAGE];
        self.0.write_message(&[], &mut message).map_err(io::Error::other)?;
        Ok(message)
    }

    pub fn read(&mut self, message: &[u8]) -> io::Result<()> {
        self.0.read_message(message, &mut []).map(drop).map_err(tampered)
    }

    /// The cipher, once each end has written and read.
    pub fn finish(self) -> io::Result<Box<Cipher>> {
        let state = self.0.into_transport_mode().map_err(io::Error::other)?;
        Ok(Box::new(Cipher { state, outbound: Queue::default(), inbound: Queue::default(), plain: Queue::default() }))
    }
}

/// Bytes in a buffer that only grows, and so is cleared only once.
#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Queue {
    fn held(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// Room for `bytes` after what it holds.
    fn room(&mut self, bytes: usize) -> &mut [u8] {
        self.bytes.copy_within(self.start..self.end, 0);
        self.end -= std::mem::take(&mut self.start);
        if self.bytes.len() < self.end + bytes {
            self.bytes.resize(self.end + bytes, 0);
        }
        &mut self.bytes[self.end..][..bytes]
    }
}

/// The keys of one connection, and the records that are on their way through it.
pub struct Cipher {
    state: TransportState,
    outbound: Queue,
    inbound: Queue,
    plain: Queue,
}

impl Cipher {
    /// Encrypts the start of `plain` as one more record to send. Returns how many bytes that holds.
    pub fn seal(&mut self, plain: &[u8]) -> io::Result<usize> {
        let plain = &plain[..plain.len().min(MOST_PLAIN)];
        if !plain.is_empty() {
            let (length, message) = self.outbound.room(LENGTH + plain.len() + TAG).split_at_mut(LENGTH);
            let bytes = self.state.write_message(plain, message).map_err(io::Error::other)?;
            length.copy_from_slice(&(bytes as u16).to_be_bytes());
            self.outbound.end += LENGTH + bytes;
        }
        Ok(plain.len())
    }

    pub fn has_unsent(&self) -> bool {
        !self.outbound.held().is_empty()
    }

    /// Gives all records to `send`, unless that fails first.
    pub fn flush(&mut self, mut send: impl FnMut(&[u8]) -> io::Result<usize>) -> io::Result<()> {
        while self.has_unsent() {
            self.outbound.start += send(self.outbound.held())?;
        }
        Ok(())
    }

    /// Decrypts into `room` what `receive` brings. Returns zero only if that does.
    pub fn open(
        &mut self,
        room: &mut [MaybeUninit<u8>],
        mut receive: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        while self.plain.held().is_empty() {
            let held = self.inbound.held();
            let length = held.first_chunk().map(|&length| LENGTH + usize::from(u16::from_be_bytes(length)));
            if let Some(record) = length.and_then(|length| held.get(LENGTH..length)) {
                let bytes = self.state.read_message(record, self.plain.room(record.len())).map_err(tampered)?;
                self.plain.end += bytes;
                self.inbound.start += LENGTH + record.len();
                continue;
            }
            // The rest of this record, and enough of the next for a short one.
            let wanted = length.map_or(0, |length| length - held.len()) + LONGEST_RECORD / 32;
            match receive(self.inbound.room(wanted))? {
                0 => return Ok(0),
                bytes => self.inbound.end += bytes,
            }
        }
        let bytes = room.len().min(self.plain.held().len());
        room[..bytes].write_copy_of_slice(&self.plain.held()[..bytes]);
        self.plain.start += bytes;
        Ok(bytes)
    }
}
