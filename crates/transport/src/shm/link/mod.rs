//! A stream of bytes each way between two ranks on one host, cut into fragments. A fragment travels inline in a cell or
//! in a slot, or the receiver reads it directly from the sender's buffer.
//!
//! - To send, check [`Link::has_room`], [claim](Link::claim) and fill a slot if one is needed, and use a
//!   [`Link::permit`].
//! - To receive, call [`Link::front`], read the fragment, and call [`Link::consume`].
//! - The fast path receives with [`Link::await_whole`] and [`Link::pop_whole`] instead.

mod permit;
mod resend;

pub use permit::Permit;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use resend::Resending;
use tutti_plan::Rank;
use tutti_sys::error::Result;
use tutti_sys::mapping::{Mapping, Pinned};

use super::directory::Directory;
use super::member::{Member, Presence};
use super::notifier::{Notifier, SleepingFlag};
use super::process::Process;
use super::ring::{self, Cursor};
use super::slot::Claim;
use super::warm::Warm;
use crate::copy::{prefetch_to_read, prefetch_to_write};

/// The most fragments in flight each way.
pub const CELLS: usize = 8;
/// The longest fragment that is read from the sender's own buffer. Each one that is consumed counts as progress.
pub const DIRECT_BYTES: usize = 1 << 20;

type Ring = ring::Ring<CELLS>;
/// The size of a cache line, half a cell.
const LINE: usize = 64;

/// The low bits of a label hold a fragment's kind, and the rest hold its length.
const KIND_BITS: u32 = 3;
const KIND: u32 = (1 << KIND_BITS) - 1;
const INLINE: u32 = 0;
const SENDERS_SLOT: u32 = 1;
const RECEIVERS_SLOT: u32 = 2;
const FANOUT_SLOT: u32 = 3;
const DIRECT: u32 = 4;
const _: () = assert!(DIRECT_BYTES < 1 << (ring::LABEL_BITS - KIND_BITS));

/// How many polls for a small message run without a pause instruction. One pause takes a fifth of such a call's time.
const EAGER_SPINS: u32 = 256;

/// In place of an offset, for a buffer that is not from the library's allocator.
const PRIVATE: u64 = u64::MAX;

/// A slot in this rank's arena or the peer's.
#[derive(Clone, Copy)]
pub struct Slot {
    index: u16,
    ours: bool,
    claim: Pinned<Claim>,
    pub data: *mut u8,
    /// Whether its lines are likely in another core's cache.
    pub is_cold: bool,
}

/// Where a fragment's bytes are.
#[derive(Clone, Copy)]
pub enum Storage {
    Cell,
    Slot {
        slot: Slot,
        only_reader: bool,
    },
    /// In the buffer of a thread of this process.
    Thread,
    /// In the sender's shared buffer, which this process has mapped.
    Mapped,
    /// In the sender's private memory: the address is not ours.
    Private,
    /// In a copy of a piece of that, which the sender has made on request.
    Resent {
        is_last: bool,
    },
}

/// The unread rest of the oldest fragment.
#[derive(Clone, Copy)]
pub struct Fragment {
    pub fingerprint: u64,
    pub data: *const u8,
    pub bytes: usize,
    pub storage: Storage,
}

impl Fragment {
    /// Whether it is in a buffer of the sender's caller.
    #[inline(always)]
    pub fn is_borrowed(&self) -> bool {
        !matches!(self.storage, Storage::Cell | Storage::Slot { .. } | Storage::Resent { .. })
    }
}

/// This rank's end of a link. It must not outlive the directory that it was opened from.
pub struct Link {
    cursor: Cursor,
    outbound: Pinned<Ring>,
    inbound: Option<Pinned<Ring>>,
    front: Option<Fragment>,
    /// The slots that this link read last. Each entry is a slot's index, and whether it is in this rank's arena.
    warm: Warm<(u16, bool), CELLS>,
    /// Slots of our own that this link has used, by position in the pipeline.
    familiar: [Option<u16>; CELLS],
    turn: usize,
    heap: Option<Arc<Mapping>>,
    resending: Resending,
    pub peer: Rank,
    channel: usize,
    pub presence: Pinned<Presence>,
    pub process: Pinned<Process>,
    notifier: Pinned<Notifier>,
}

impl Link {
    pub fn open(directory: &Directory, member: &Member, channel: usize) -> Result<Self> {
        let peer = member.rank;
        let ring = directory.memory.own.arena.record::<Ring>(directory.open_ring(peer, channel, size_of::<Ring>())?);

        // SAFETY: the directory keeps these processes and their arenas alive.
        let (outbound, presence, process, notifier) = unsafe {
            let notifier = &member.process.arena.header().notifier;
            (Pinned::new(ring), Pinned::new(member.presence()), Pinned::new(&*member.process), Pinned::new(notifier))
        };
        let (cursor, warm, familiar) = Default::default();
        Ok(Self {
            cursor,
            outbound,
            inbound: None,
            front: None,
            warm,
            familiar,
            turn: 0,
            heap: None,
            resending: Resending::default(),
            peer,
            channel,
            presence,
            process,
            notifier,
        })
    }

    #[inline(always)]
    pub fn sleeper(&self) -> (&SleepingFlag, &Notifier) {
        (&self.presence.sleeping_flag, &self.notifier)
    }

    /// Whether fewer than `depth` fragments are in flight. That stays so until this rank sends.
    #[inline(always)]
    pub fn has_room(&mut self, depth: usize) -> bool {
        self.cursor.has_room(&self.outbound, depth.min(CELLS) as u32)
    }

    /// The right to send one fragment.
    ///
    /// # Panics
    /// If the ring is full. A sender asks [`Self::has_room`] of all its links before it sends on any.
    #[inline(always)]
    pub fn permit(&mut self) -> Permit<'_> {
        assert!(self.has_room(CELLS), "a fragment is sent only when its ring has room");
        Permit(self)
    }

    #[inline(always)]
    fn slot(&self, directory: &Directory, index: u16, ours: bool) -> Slot {
        let (claim, data) = if ours { &directory.memory.own.arena } else { &self.process.arena }.slot(index);
        // SAFETY: the directory keeps both arenas mapped.
        Slot { index, ours, claim: unsafe { Pinned::new(claim) }, data, is_cold: true }
    }

    /// Claims a slot for `readers` ranks, one of which is this link's peer. If `resting` is given and there is one
    /// reader, it first tries the slots that this link has just read, skipping the `resting` newest.
    #[inline(always)]
    pub fn claim(
        &mut self,
        directory: &Directory,
        readers: usize,
        depth: usize,
        resting: Option<usize>,
    ) -> Option<Slot> {
        let take = |slot: &Slot| slot.claim.take(directory.claimant, readers as u16);
        while let Some(resting) = resting
            && readers == 1
            && let Some((index, ours)) = self.warm.pop(resting)
        {
            if let Some(slot) = Some(self.slot(directory, index, ours)).filter(take) {
                return Some(Slot { is_cold: false, ..slot });
            }
        }
        self.claim_cold(directory, readers, depth)
    }

    /// Gives back a slot that was claimed and not sent.
    pub fn unclaim(slot: Slot) {
        slot.claim.release(true);
    }

    #[inline(never)]
    fn claim_cold(&mut self, directory: &Directory, readers: usize, depth: usize) -> Option<Slot> {
        let take = |slot: &Slot| slot.claim.take(directory.claimant, readers as u16);
        let turn = self.turn;
        let peer = self.peer;
        self.turn = if turn + 1 < depth.min(CELLS) { turn + 1 } else { 0 };
        let slot = self.familiar[turn].map(|index| self.slot(directory, index, true)).filter(take).or_else(|| {
            self.familiar[turn] = directory.memory.slots.take(
                &directory.memory.own.arena,
                directory.claimant,
                readers as u16,
                directory.numa_placement(peer),
            );
            Some(self.slot(directory, self.familiar[turn]?, true))
        });
        // Prefetch the next slot's claim. Its reader wrote it last, so an atomic operation would wait for the cache
        // line.
        self.familiar[self.turn].inspect(|&next| prefetch_to_write(directory.memory.own.arena.slot(next).0));
        slot
    }

    /// Fetches the first `bytes` of the next cold slot for writing. Where data goes one way, a sender does this while
    /// its last message is being read, so that the next one crosses between cores once instead of twice.
    #[inline(never)]
    pub fn prepare_cold(&self, directory: &Directory, bytes: usize) {
        let next = self.familiar[self.turn].map(|index| self.slot(directory, index, true));
        if let Some(slot) = next.filter(|slot| slot.claim.is_idle()) {
            (0..bytes).step_by(LINE).for_each(|at| prefetch_to_write(slot.data.wrapping_add(at)));
        }
    }

    #[cold]
    fn find_inbound(&mut self, directory: &Directory) -> Option<Pinned<Ring>> {
        let ring = self.process.arena.record(directory.find_ring(self.peer, self.channel)?);
        // SAFETY: the directory keeps the peer's arena mapped.
        self.inbound = Some(unsafe { Pinned::new(ring) });
        self.inbound
    }

    /// What is left of the oldest fragment, if one has arrived.
    #[inline(always)]
    pub fn front(&mut self, directory: &Directory) -> Result<Option<&Fragment>> {
        if self.front.is_none()
            && let Some(inbound) = self.inbound.or_else(|| self.find_inbound(directory))
            && let Some(label) = self.cursor.peek(&inbound)
        {
            // SAFETY: `peek` has seen the flag, and the peer leaves the cell alone until it is popped.
            let body = unsafe { &*self.cursor.front(&inbound).body.get() };
            let kind = label & KIND;
            let bytes = (label >> KIND_BITS) as usize;
            let (data, storage) = match kind {
                INLINE => (body.payload.as_ptr().cast(), Storage::Cell),
                DIRECT => self.locate(body.payload[0] as usize, body.payload[1], bytes)?,
                _ => {
                    let slot = self.slot(directory, body.payload[0] as u16, kind == RECEIVERS_SLOT);
                    prefetch_to_write(&*slot.claim);
                    (slot.data.cast_const(), Storage::Slot { slot, only_reader: kind != FANOUT_SLOT })
                }
            };
            self.front = match storage {
                Storage::Private if self.resending.cannot_read => {
                    self.next_piece(&inbound, data, bytes, body.fingerprint)
                }
                _ => Some(Fragment { fingerprint: body.fingerprint, data, bytes, storage }),
            };
        }
        Ok(self.front.as_ref())
    }

    /// Like [`Self::front`], but looks `spins` more times if need be. An error is left for `front` to report.
    #[inline(always)]
    pub fn await_front(&mut self, directory: &Directory, spins: u32) -> Option<Fragment> {
        let inbound = self.inbound.filter(|_| self.front.is_none())?;
        prefetch_to_write(Cursor::counter(&inbound));
        for spun in 0..spins {
            prefetch_to_read(std::ptr::from_ref(self.cursor.front(&inbound)).wrapping_byte_add(LINE));
            match self.cursor.peek(&inbound) {
                Some(_) => break,
                None if spun >= EAGER_SPINS => std::hint::spin_loop(),
                None => {}
            }
        }
        self.front(directory).ok()?.copied()
    }

    /// Spins for the next fragment, and returns its data if it is the expected whole message in a cell or a slot.
    /// It changes nothing until `pop_whole`, and is not for use once `front` has returned a fragment.
    #[inline(always)]
    pub fn await_whole(
        &mut self,
        directory: &Directory,
        fingerprint: u64,
        bytes: usize,
        spins: u32,
    ) -> Option<*const u8> {
        let inbound = self.inbound?;
        let cell = self.cursor.front(&inbound);
        prefetch_to_write(Cursor::counter(&inbound));
        let mut spun = 0;
        let label = loop {
            if bytes > ring::PAYLOAD - LINE && bytes <= ring::PAYLOAD {
                prefetch_to_read(std::ptr::from_ref(cell).wrapping_byte_add(LINE));
            }
            match self.cursor.peek(&inbound) {
                Some(label) => break label,
                None if spun == spins => return None,
                None if spun >= EAGER_SPINS => std::hint::spin_loop(),
                None => {}
            }
            spun += 1;
        };
        // SAFETY: as in `front`.
        let body = unsafe { &*cell.body.get() };
        let kind = label & KIND;
        if body.fingerprint != fingerprint || (label >> KIND_BITS) as usize != bytes || kind == DIRECT {
            return None;
        }
        if kind == INLINE {
            return Some(body.payload.as_ptr().cast());
        }
        let slot = self.slot(directory, body.payload[0] as u16, kind == RECEIVERS_SLOT);
        prefetch_to_write(&*slot.claim);
        Some(slot.data)
    }

    /// Gives back the room of the message that `await_whole` returned.
    #[inline(always)]
    pub fn pop_whole(&mut self, directory: &Directory) {
        let Some(inbound) = self.inbound else { return };
        if let Some(kind) = self.cursor.peek(&inbound).map(|label| label & KIND).filter(|&kind| kind != INLINE) {
            // SAFETY: as in `front`.
            let index = unsafe { (*self.cursor.front(&inbound).body.get()).payload[0] };
            self.release(self.slot(directory, index as u16, kind == RECEIVERS_SLOT), kind != FANOUT_SLOT);
        }
        self.cursor.pop(&inbound);
    }

    #[inline(always)]
    fn release(&mut self, slot: Slot, only_reader: bool) {
        slot.claim.release(only_reader);
        if only_reader {
            self.warm.push((slot.index, slot.ours));
        }
    }

    fn locate(&mut self, address: usize, offset: u64, bytes: usize) -> Result<(*const u8, Storage)> {
        if self.process.is_local() {
            return Ok((std::ptr::with_exposed_provenance(address), Storage::Thread));
        }
        if offset == PRIVATE {
            return Ok((std::ptr::without_provenance(address), Storage::Private));
        }
        let end = offset as usize + bytes;
        let heap = match self.heap.take().filter(|heap| heap.len() >= end) {
            Some(heap) => heap,
            None => self.process.heap(end)?,
        };
        Ok((self.heap.insert(heap).start().wrapping_add(offset as usize), Storage::Mapped))
    }

    /// The fragment that `front` last returned.
    #[inline(always)]
    pub fn fragment(&self) -> &Fragment {
        self.front.as_ref().expect("a fragment has arrived")
    }

    /// Marks the first `bytes` of that fragment as read, and gives its room back once all are.
    #[inline(always)]
    pub fn consume(&mut self, bytes: usize) {
        let (Some(front), Some(inbound)) = (&mut self.front, self.inbound) else { return };
        front.data = front.data.wrapping_add(bytes);
        front.bytes -= bytes;
        if front.bytes == 0 {
            let storage = front.storage;
            self.front = None;
            match storage {
                Storage::Slot { slot, only_reader } => self.release(slot, only_reader),
                Storage::Resent { is_last: false } => return,
                _ => {}
            }
            self.cursor.pop(&inbound);
        }
    }

    /// The credit that the peer has given back so far, which wraps.
    pub fn refunded(&self) -> u32 {
        self.outbound.refunded.load(Ordering::Relaxed)
    }

    /// Tells the peer how much credit it has been given back in all.
    pub fn refund(&self, total: u32) {
        self.inbound.inspect(|inbound| inbound.refunded.store(total, Ordering::Relaxed));
    }
}
