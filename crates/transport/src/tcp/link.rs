//! A link to a rank on another host: messages, each a header and its bytes, on sockets of the link's own.
//!
//! Having its own sockets gives every link the kernel's flow control, and leaves communicators no lock to share. Large
//! messages go straight between the kernel and the caller's buffers; the rest passes through a small staging buffer (a
//! *stage*) in each direction.
//!
//! After [`Link::open`], poll [`Link::is_connected`] until it is true. Then:
//!
//! - To send, call `flush` and `begin`. Then call `room` and `commit`, or `send_from`, until the message is complete.
//! - To receive, call `header`. Then call `stage`, `staged` and `consume`, or `receive_into`.

use std::io;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use tutti_plan::Rank;
use tutti_sys::error::{Error, ErrorKind};
use tutti_sys::limits::descriptor_remedy;

use super::stream::Stream;
use crate::channel::PINNED_CHANNEL;
use crate::connect::connection_manager::ConnectionId;
use crate::connect::handshake::{is_outage, was_dropped, was_refused};
use crate::message::{Header, LatestCall, Stretch, ZERO_COPY_BYTES, ZeroCopy};
use crate::peers::Peers;

/// The most bytes that are staged each way.
pub const STAGE_BYTES: usize = 64 << 10;
/// How much is read along with a header, so that a small message takes one system call.
const FIRST_READ: usize = 16 << 10;
/// The fingerprint and the length, then the number and signature of the sender's latest collective.
const HEADER: usize = 40;
/// Every element size divides this.
const GRAIN: usize = 16;

/// The most bytes in one system call, so that the other transfers get their turns.
const CALL_BYTES: usize = 1 << 20;
/// The same in a reduction, where what was just sent should still be in cache when its answer is folded.
const REDUCING_CALL_BYTES: usize = 256 << 10;
/// A short message is written in pieces that each fit one of the kernel's 64 KiB packets. Beside writing it whole,
/// that measured up to twice as fast at 128 KiB on loopback, level at 512 KiB, and a third slower at 1 MiB.
const SHORT_BYTES: usize = 512 << 10;
const PACKET_BYTES: usize = (64 << 10) - 512;

/// The pause after a dial has failed.
const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// The failure detector judges outages, not TCP. This limit also ends a connection whose receiver reads nothing.
const LONGEST_STALL: Duration = Duration::from_secs(7 * 24 * 3600);

/// How much of `stretch` to move in one system call.
fn call_bytes(stretch: Stretch) -> usize {
    stretch.bytes.min(if stretch.is_reduction { REDUCING_CALL_BYTES } else { CALL_BYTES })
}

/// A queue of bytes whose memory is allocated when first used.
#[derive(Default)]
struct Stage {
    bytes: Vec<u8>,
    start: usize,
}

impl Stage {
    fn held(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    /// Drops the first `bytes`.
    fn advance(&mut self, bytes: usize) {
        self.start += bytes;
        if self.start == self.bytes.len() {
            self.start = 0;
            self.bytes.clear();
        }
    }

    /// Room for `bytes` more.
    fn room(&mut self, bytes: usize) -> &mut [MaybeUninit<u8>] {
        self.bytes.drain(..std::mem::take(&mut self.start));
        self.bytes.reserve_exact(bytes);
        &mut self.bytes.spare_capacity_mut()[..bytes]
    }

    /// # Safety
    /// That many bytes of `room` must have been written.
    unsafe fn fill(&mut self, bytes: usize) {
        // SAFETY: passed on from the caller.
        unsafe { self.bytes.set_len(self.bytes.len() + bytes) };
    }
}

/// This rank's end of a link.
pub struct Link {
    peer: Rank,
    channel: u32,
    pub stream: Stream,
    /// Why the last dial has failed, and when to dial again.
    redial: Option<Box<(io::Error, Instant)>>,
    inbound: Stage,
    /// The message being read, with the bytes that are left of it.
    front: Option<Header>,
    /// What the peer had last called when it sent that message. It goes into the error if the fingerprint is wrong.
    pub call: LatestCall,
    outbound: Stage,
}

impl Link {
    /// Asks for the link's sockets, which arrive later.
    pub fn open(peers: &Peers, peer: Rank, channel: usize) -> Self {
        let channel = channel as u32;
        (0..peers.rails() as u32).for_each(|rail| peers.connect(ConnectionId { peer, channel, rail, generation: 0 }));
        Self::over(Stream::new(peers.rails()), peer, channel)
    }

    fn over(stream: Stream, peer: Rank, channel: u32) -> Self {
        Self {
            peer,
            channel,
            stream,
            redial: None,
            inbound: Stage::default(),
            front: None,
            call: LatestCall::NONE,
            outbound: Stage::default(),
        }
    }

    /// The error for a failure on this link.
    #[cold]
    pub fn lost(&self, peers: &Peers, error: &io::Error) -> Error {
        let rank = peers.rank;
        let peer = self.peer;
        let rail = self.stream.missing().map_or(0, |(rail, _)| rail);
        let verb = if self.stream.was_connected() { "lost its connection to" } else { "cannot connect to" };
        if error.raw_os_error() == Some(libc::EMFILE) {
            return Error::new(
                ErrorKind::System,
                format!("rank {rank} {verb} rank {peer}: {error}{}", descriptor_remedy()),
            );
        }
        Error::blaming(
            peer,
            ErrorKind::PeerLost,
            format!("rank {rank} {verb} rank {peer} at {}: {error}", peers.address(peer, rail)),
        )
    }

    /// Whether the sockets are there. Nothing else may be called until they are.
    #[inline]
    pub fn is_connected(&mut self, peers: &Peers) -> io::Result<bool> {
        if self.stream.missing().is_none() { Ok(true) } else { self.connect(peers) }
    }

    /// Takes the connections that have come. After an error that may pass, it dials again.
    #[cold]
    fn connect(&mut self, peers: &Peers) -> io::Result<bool> {
        while let Some((rail, generation)) = self.stream.missing() {
            let id = ConnectionId { peer: self.peer, channel: self.channel, rail: rail as u32, generation };
            if self.redial.as_ref().is_none_or(|redial| redial.1 <= Instant::now()) && !peers.accepted.has(id) {
                peers.connect(id);
            }
            match peers.accepted.take(id) {
                None => return Ok(false),
                Some(Err(error)) if was_dropped(&error) || was_refused(&error) || is_outage(&error) => {
                    self.redial = Some(Box::new((error, Instant::now() + REDIAL_PAUSE)));
                    return Ok(false);
                }
                Some(connection) => {
                    let connection = connection?;
                    connection.keep_alive(peers.network.keepalive);
                    connection.give_up_after(LONGEST_STALL);
                    connection.retransmit_every_second();
                    self.redial = None;
                    self.stream.connect(connection)?;
                }
            }
        }
        Ok(true)
    }

    /// Changes to the connections that the peer has made in place of ones that were reset. The peer may be waiting for
    /// that, while this rank has no use for the link.
    pub fn take_replacements(&mut self, peers: &Peers) -> io::Result<()> {
        for rail in 0..peers.rails() {
            let generation = self.stream.generation(rail) + 1;
            let id = ConnectionId { peer: self.peer, channel: self.channel, rail: rail as u32, generation };
            if self.stream.missing().is_none() && peers.accepted.has(id) {
                self.stream.lose(rail)?;
                self.connect(peers)?;
            }
        }
        Ok(())
    }

    /// Why the last dial has failed, while the link dials again.
    pub fn dial_error(&self) -> Option<&io::Error> {
        self.redial.as_ref().map(|redial| &redial.0)
    }

    /// Hands the kernel what is staged, and says whether that was all. Sending needs this first.
    pub fn flush(&mut self) -> io::Result<bool> {
        while !self.outbound.held().is_empty() {
            match self.stream.write(self.outbound.held(), &[])? {
                0 => return Ok(false),
                written => self.outbound.advance(written),
            }
        }
        self.stream.flush()
    }

    /// Stages the start of a message.
    pub fn begin(&mut self, header: Header, call: LatestCall) {
        self.outbound.bytes.extend(header.words(call).map(u64::to_le_bytes).as_flattened());
    }

    /// Where to put up to [`STAGE_BYTES`] bytes for `commit`.
    pub fn room(&mut self, bytes: usize) -> *mut u8 {
        self.outbound.room(bytes).as_mut_ptr().cast()
    }

    /// Sends the bytes put in `room`, or keeps them for `flush`.
    ///
    /// # Safety
    /// They must have been written.
    pub unsafe fn commit(&mut self, bytes: usize) -> io::Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.outbound.fill(bytes) };
        self.flush().map(drop)
    }

    /// Sends as much of the stretch at `data` as the kernel accepts, without staging it. A short stretch must be staged
    /// instead.
    ///
    /// # Safety
    /// The stretch must be readable, and nothing may write it during the call.
    pub unsafe fn send_from(&mut self, data: *const u8, stretch: Stretch) -> io::Result<ZeroCopy> {
        if stretch.bytes < ZERO_COPY_BYTES {
            return Ok(ZeroCopy::Staged);
        }
        let most = if stretch.message_bytes <= SHORT_BYTES { PACKET_BYTES } else { usize::MAX };
        // SAFETY: passed on from the caller.
        let data = unsafe { std::slice::from_raw_parts(data, call_bytes(stretch).min(most)) };
        self.write(data, stretch.element_size).map(ZeroCopy::Moved)
    }

    /// Receives directly into the stretch at `room`. The data must be staged instead if the stretch is short, or if
    /// some is staged already.
    ///
    /// # Safety
    /// The stretch must be writable, and nothing else may use it during the call.
    pub unsafe fn receive_into(&mut self, room: *mut u8, stretch: Stretch) -> io::Result<ZeroCopy> {
        if stretch.bytes < ZERO_COPY_BYTES || !self.staged().is_empty() {
            return Ok(ZeroCopy::Staged);
        }
        // SAFETY: passed on from the caller.
        let room = unsafe { std::slice::from_raw_parts_mut(room.cast(), call_bytes(stretch)) };
        self.read(room, stretch.element_size).map(ZeroCopy::Moved)
    }

    /// Sends as many whole elements of `data` as the kernel takes, and returns their bytes. The rest of an element
    /// that it cut is staged.
    fn write(&mut self, data: &[u8], element_size: usize) -> io::Result<usize> {
        let staged = self.outbound.held().len();
        let written = self.stream.write(self.outbound.held(), data)?;
        self.outbound.advance(written.min(staged));
        let taken = written.saturating_sub(staged);
        self.outbound.bytes.extend(&data[taken..taken.next_multiple_of(element_size)]);
        Ok(taken.next_multiple_of(element_size))
    }

    /// Reads until `least` bytes are staged, or nothing more has come. It stages at most `most`.
    fn gather(&mut self, least: usize, most: usize) -> io::Result<bool> {
        while self.inbound.held().len() < least {
            let wanted = most - self.inbound.held().len();
            match self.stream.read(self.inbound.room(wanted))? {
                0 => return Ok(false),
                // SAFETY: the kernel has written these.
                read => unsafe { self.inbound.fill(read) },
            }
        }
        Ok(true)
    }

    /// The oldest message's fingerprint and the bytes left of it, once its header has come.
    pub fn header(&mut self) -> io::Result<Option<Header>> {
        let ahead = if self.channel as usize == PINNED_CHANNEL { 0 } else { FIRST_READ };
        if self.front.is_none() && self.gather(HEADER, HEADER + ahead)? {
            let words = std::array::from_fn(|word| u64::from_le_bytes(self.inbound.held().as_chunks().0[word]));
            let (header, call) = Header::of(words);
            self.front = Some(header);
            self.call = call;
            self.inbound.advance(HEADER);
        }
        Ok(self.front)
    }

    fn left(&self) -> usize {
        self.front.map_or(0, |header| header.bytes)
    }

    /// The whole elements of that message that are staged.
    pub fn staged(&self) -> &[u8] {
        let held = self.inbound.held();
        &held[..if held.len() >= self.left() { self.left() } else { held.len() / GRAIN * GRAIN }]
    }

    /// Reads more of that message into the stage, until there is an element to read. If `whole`, it reads until the
    /// whole message is there, which must be at most [`STAGE_BYTES`]. Returns whether enough has arrived.
    pub fn stage(&mut self, whole: bool) -> io::Result<bool> {
        let most = self.left().min(STAGE_BYTES);
        self.gather(if whole { most } else { most.min(GRAIN) }, most)
    }

    /// Reads whole elements of that message straight into `room`, when none is staged, and returns their bytes.
    fn read(&mut self, room: &mut [MaybeUninit<u8>], element_size: usize) -> io::Result<usize> {
        let staged = self.inbound.held().len();
        let len = room.len().min(self.left());
        room[..staged].write_copy_of_slice(self.inbound.held());
        let filled = staged + self.stream.read(&mut room[staged..len])?;
        let whole = filled / element_size * element_size;
        self.inbound.advance(staged);
        // SAFETY: `filled` bytes have just been written.
        self.inbound.bytes.extend(unsafe { room[whole..filled].assume_init_ref() });
        self.pass(whole);
        Ok(whole)
    }

    /// Marks `bytes` of what is staged as read.
    pub fn consume(&mut self, bytes: usize) {
        self.inbound.advance(bytes);
        self.pass(bytes);
    }

    fn pass(&mut self, bytes: usize) {
        self.front = self.front.and_then(|header| header.after(bytes));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::connect::handshake::tests::connected;

    fn pair(rails: usize, encrypts: bool) -> [Link; 2] {
        let mut streams = [Stream::new(rails), Stream::new(rails)];
        for _ in 0..rails {
            let [near, far] = connected(encrypts);
            // An odd size, so that the kernel cuts elements.
            near.socket.set_send_buffer_size(10_007).unwrap();
            streams[0].connect(near).unwrap();
            streams[1].connect(far).unwrap();
        }
        streams.map(|stream| Link::over(stream, 0, 0))
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn messages_survive_any_cut_and_any_number_of_rails(
            rails in 1..4usize,
            encrypts in any::<bool>(),
            messages in prop::collection::vec((prop_oneof![0..9usize, 0..20_000usize], 0..5u32, any::<bool>()), 1..5),
        ) {
            let [mut sender, mut receiver] = pair(rails, encrypts);
            for (fingerprint, (count, shift, zero_copy)) in (0..).zip(messages) {
                let data: Vec<u8> = (0..count << shift).map(|at| (at % 251) as u8).collect();
                let mut sent = 0;
                let mut got = Vec::with_capacity(data.len());
                let mut over = false;
                sender.begin(Header { fingerprint, bytes: data.len() }, LatestCall::NONE);
                while !over {
                    sent += sender.write(&data[sent..], 1 << shift).unwrap();
                    let Some(header) = receiver.header().unwrap() else { continue };
                    prop_assert_eq!((header.fingerprint, header.bytes), (fingerprint, data.len() - got.len()));
                    if zero_copy && receiver.staged().is_empty() && header.bytes > GRAIN {
                        let read = receiver.read(got.spare_capacity_mut(), 1 << shift).unwrap();
                        // SAFETY: the link has written these.
                        unsafe { got.set_len(got.len() + read) };
                    } else if receiver.stage(false).unwrap() {
                        got.extend(receiver.staged());
                        receiver.consume(receiver.staged().len());
                    }
                    prop_assert!(sent % (1 << shift) == 0 && got.len() % (1 << shift) == 0);
                    over = receiver.front.is_none();
                }
                prop_assert!(got == data);
            }
        }

        #[test]
        fn no_length_from_the_wire_makes_a_link_allocate(junk in prop::collection::vec(any::<u8>(), 16..4000), whole in any::<bool>()) {
            let [mut sender, mut receiver] = pair(1, false);
            sender.write(&junk, 1).unwrap();
            while receiver.header().unwrap().is_some() && receiver.stage(whole).unwrap() {
                receiver.consume(receiver.staged().len());
            }
            prop_assert!(receiver.inbound.bytes.capacity() <= STAGE_BYTES);
        }
    }
}
