//! Compressed data on an inter-node link.
//!
//! A compressed transfer travels as *frames*. Each is a message of the link: a count of elements, and then those
//! elements coded. The sender codes the next frame while the network carries the last.

use std::io;

use tutti_reduce::{Codec, Malformed};
use tutti_transport::copy::copy;
use tutti_transport::message::{Header, LatestCall};
use tutti_transport::net_link::NetLink;

/// The most bytes that a frame's elements have before they are coded.
pub const PLAIN_BYTES: usize = 64 << 10;
const COUNT_BYTES: usize = size_of::<u32>();

/// Room for a frame's elements, aligned for any type.
#[repr(align(64))]
pub struct Plain(pub [u8; PLAIN_BYTES]);

impl Plain {
    pub fn boxed() -> Box<Self> {
        Box::new(Self([0; PLAIN_BYTES]))
    }
}

/// One frame, as it travels.
#[derive(Default)]
pub struct Frame {
    /// It only grows, so that it is not filled with zeros for each frame.
    room: Vec<u8>,
    len: usize,
}

impl Frame {
    /// The most elements in a frame on a link of `capacity` bytes. It is a multiple of the codec's block.
    pub fn most_elements(codec: Codec, element_size: usize, capacity: usize) -> usize {
        let blocks = (capacity - COUNT_BYTES) / codec.most_bytes(codec.block());
        (blocks * codec.block()).min(PLAIN_BYTES / element_size)
    }

    fn room(&mut self, bytes: usize) -> &mut [u8] {
        self.room.resize(bytes.max(self.room.len()), 0);
        &mut self.room[..bytes]
    }

    /// Makes it the frame of the `count` elements in `plain`. See [`Codec::encode`] for the residual.
    pub fn encode(&mut self, codec: Codec, plain: &[u8], count: usize, residual: Option<&mut [f32]>) {
        let (head, body) = self.room(COUNT_BYTES + codec.most_bytes(count)).split_at_mut(COUNT_BYTES);
        head.copy_from_slice(&(count as u32).to_le_bytes());
        self.len = COUNT_BYTES + codec.encode(plain, residual, body);
    }

    /// Makes it a copy of a frame that has come.
    pub fn copy_from(&mut self, bytes: &[u8]) {
        self.room(bytes.len()).copy_from_slice(bytes);
        self.len = bytes.len();
    }

    pub fn bytes(&self) -> &[u8] {
        &self.room[..self.len]
    }

    /// Sends it on a link that has room, and whose capacity it fits.
    pub fn send(&self, link: &mut NetLink, fingerprint: u64, call: LatestCall) -> io::Result<()> {
        assert!(self.len <= link.capacity(), "a frame is cut to fit its link");
        link.begin(Header { fingerprint, bytes: self.len }, call);
        // SAFETY: the link's room has these bytes, and is apart from the frame.
        unsafe {
            copy(self.room.as_ptr(), link.room(self.len), self.len);
            link.commit(self.len)
        }
    }
}

/// The count of a frame's elements, which must be from one to `most`, and their code.
pub fn parse(frame: &[u8], most: usize) -> Result<(usize, &[u8]), Malformed> {
    let (count, body) = frame.split_first_chunk().ok_or(Malformed)?;
    let count = u32::from_le_bytes(*count) as usize;
    if (1..=most).contains(&count) { Ok((count, body)) } else { Err(Malformed) }
}

/// Reads the rest of the link's oldest message, whose header has come. Says whether all of it is staged.
pub fn stage(link: &mut NetLink, header: Header) -> io::Result<bool> {
    if header.bytes > link.capacity() {
        return Err(malformed(Malformed));
    }
    link.stage(true)
}

pub fn malformed(cause: Malformed) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

/// The elements of the last frame that came on a link.
pub struct Decoded {
    plain: Box<Plain>,
    start: usize,
    end: usize,
}

impl Decoded {
    pub fn new() -> Self {
        Self { plain: Plain::boxed(), start: 0, end: 0 }
    }

    /// Those that have not been read.
    pub fn unread(&self) -> &[u8] {
        &self.plain.0[self.start..self.end]
    }

    pub fn consume(&mut self, bytes: usize) {
        self.start += bytes;
    }

    /// Takes the frame that `link` has staged. It may have up to `most` elements.
    pub fn take(&mut self, link: &mut NetLink, codec: Codec, element_size: usize, most: usize) -> io::Result<()> {
        let frame = link.staged();
        let (count, body) = parse(frame, most.min(PLAIN_BYTES / element_size)).map_err(malformed)?;
        codec.decode(body, &mut self.plain.0[..count * element_size]).map_err(malformed)?;
        (self.start, self.end) = (0, count * element_size);
        link.consume(frame.len());
        Ok(())
    }
}
