//! Where the slots and signals of each link are.
//!
//! Ranks that reach each other's GPU memory have *direct* links, whose slots are in the receiver's pool. All others
//! have *carried* links: each end has slots in its own host memory, made when a call first needs them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tutti_cuda::{Device, DeviceMemory, PinnedMemory};
use tutti_plan::Rank;
use tutti_plan::gpu::{DIRECT_LANES, Slots, Terms, Width};
use tutti_runtime::{Error, ErrorKind, Lease, Result};

use crate::layout::{Address, Link, MAX_CHANNELS, Signals};
use crate::memory::{Words, zeroed};
use crate::pool::{OwnPool, Pool, Reached};
use crate::{cuda_error, unpoisoned};

/// A carried slot starts with this many bytes that hold its header while it travels.
pub const PREFIX: usize = 128;
const MESSAGE_LANE: usize = DIRECT_LANES - 1;
const MAX_CARRIED: usize = 8192;
/// How many of those may be wide. A rank has wide links only to its neighbours in a few rings and trees.
const MAX_WIDE: usize = 256;
/// The most pinned memory that a thread sets aside for its links.
const MAX_RESERVE_BYTES: usize = 512 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Side {
    Sending,
    Receiving,
}

/// Names this rank's end of a link.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct End {
    pub peer: Rank,
    lane: usize,
    pub side: Side,
    /// It matters only if the link is carried.
    width: Width,
}

impl End {
    /// For the `nth` lane in which a schedule has this rank send to, or receive from, `peer`.
    pub fn of_collectives(peer: Rank, nth: usize, side: Side, width: Width) -> Result<Self> {
        if nth >= MESSAGE_LANE {
            let message = format!("two GPUs can talk in {MESSAGE_LANE} lanes of a schedule, and no more");
            return Err(Error::new(ErrorKind::Setting, message));
        }
        Ok(Self { peer, lane: nth, side, width })
    }

    pub fn of_messages(peer: Rank, side: Side) -> Self {
        Self { peer, lane: MESSAGE_LANE, side, width: Width::Narrow }
    }

    /// The tag of the host engine's messages that carry one of its channels.
    pub fn tag(self, channel: usize) -> u32 {
        ((self.lane * 2 + self.width as usize) * MAX_CHANNELS + channel) as u32
    }

    /// How many places round the ranks its data goes, which is the same at both ends.
    pub fn distance(self, rank: Rank, ranks: u32) -> u32 {
        match self.side {
            Side::Sending => (self.peer + ranks - rank) % ranks,
            Side::Receiving => (rank + ranks - self.peer) % ranks,
        }
    }

    /// Messages to different peers start at different channels, so that short ones run side by side.
    pub fn first_channel(self, rank: Rank, terms: &Terms) -> u16 {
        if self.lane != MESSAGE_LANE || terms.is_gated {
            return 0;
        }
        let ranks = terms.layout.ranks();
        let stride = (terms.channels / ranks as usize).max(1);
        (self.distance(rank, ranks) as usize * stride % terms.channels) as u16
    }
}

/// Another rank of this host.
pub struct Mate {
    pub rank: Rank,
    /// This rank's place among that one's mates.
    pub own_place: usize,
    pub pool: Option<Reached>,
    /// What it tells, if kernels are gated.
    pub outbox: Option<Words<Signals>>,
}

/// The GPU memory that a rank shares with its mates. The fields are dropped in this order: it closes their pools, says
/// so, and only then lets go of its own.
pub struct Neighbourhood {
    /// In rank order.
    pub mates: Vec<Mate>,
    pub lease: Lease,
    pub pool: Option<OwnPool>,
}

/// The signals that pass through the proxy, in host memory.
pub struct Boxes {
    pub inbox: Words<Signals>,
    pub outbox: Words<Signals>,
}

/// A link that the proxy serves.
#[derive(Clone, Copy)]
pub struct Relayed {
    pub end: End,
    pub id: u32,
    /// The index of its first channel in the boxes, and how many it has there.
    pub signals: usize,
    pub voices: usize,
    pub route: Route,
}

#[derive(Clone, Copy)]
pub enum Route {
    /// The first channel's first slot with its prefix, the bytes from one slot to the next, and a channel's slots.
    Carried { slots: Address, stride: usize, depth: usize },
    /// The mate, and the index of the other end in its outbox.
    Gated { mate: usize, signals: usize },
}

#[derive(Default)]
struct Book {
    open: HashMap<End, Link>,
    /// How many carried links there are, and how many signals and counts they have.
    carried: usize,
    signals: usize,
    counts: usize,
    pinned: Vec<PinnedMemory>,
    /// What is unused of the last of those.
    spare: std::ops::Range<Address>,
}

impl Book {
    fn pin(&mut self, device: Device, bytes: usize) -> Result<()> {
        let memory = PinnedMemory::new(device, bytes).map_err(cuda_error)?;
        let start = memory.as_ptr().expose_provenance();
        self.spare = start..start + bytes;
        self.pinned.push(memory);
        Ok(())
    }
}

pub struct Links {
    device: Device,
    rank: Rank,
    pub near: Neighbourhood,
    pub boxes: Boxes,
    /// A gated kernel's copies of the inbox and outbox, and then each block's count for each link.
    memory: DeviceMemory,
    book: Mutex<Book>,
    /// The links that the proxy has yet to take on. It must not wait for the book, which is held during calls into
    /// CUDA.
    pub fresh: Mutex<Vec<Relayed>>,
}

/// The id of a direct link, which is also its place among the signals of a pool or of a gated rank's boxes.
fn direct_id(mate: usize, lane: usize, side: Side) -> usize {
    (mate * DIRECT_LANES + lane) * 2 + side as usize
}

/// How many direct links a rank with so many mates can have.
pub fn direct_links(mates: usize) -> usize {
    direct_id(mates, 0, Side::Sending)
}

/// How many carried links a rank can have: each way, a narrow one for each lane and a wide one for each of a
/// collective's.
pub fn most_carried(ranks: usize) -> usize {
    (ranks * 2 * (DIRECT_LANES + MESSAGE_LANE)).min(MAX_CARRIED)
}

/// How many channels all those links have together.
fn most_carried_channels(terms: &Terms) -> usize {
    let links = most_carried(terms.layout.ranks() as usize);
    links * terms.carried(Width::Narrow).channels + links.min(MAX_WIDE) * terms.carried(Width::Wide).channels
}

/// The bytes from one carried slot to the next. Gated blocks share each.
fn carried_stride(terms: &Terms, slots: Slots) -> usize {
    PREFIX + slots.bytes * slots.channels / terms.voices(slots)
}

fn carried_bytes(terms: &Terms, width: Width) -> usize {
    let slots = terms.carried(width);
    terms.voices(slots) * slots.depth * carried_stride(terms, slots)
}

impl Links {
    /// A gated rank brings its outbox, since its mates have had to learn where that is.
    pub fn new(
        device: Device,
        rank: Rank,
        terms: &Terms,
        near: Neighbourhood,
        outbox: Option<Words<Signals>>,
    ) -> Result<Self> {
        let carried_channels = if terms.has_carried { most_carried_channels(terms) } else { 0 };
        let signals = outbox.as_ref().map_or(carried_channels, |outbox| outbox.len());
        let outbox = outbox.map_or_else(|| Words::private(device, signals), Ok)?;
        let boxes = Boxes { inbox: Words::private(device, signals)?, outbox };
        let copies = if terms.is_gated { 2 * signals * size_of::<Signals>() } else { 0 };
        let counts = direct_links(near.mates.len()) * terms.channels + carried_channels;
        let memory = zeroed(device, copies + counts * size_of::<u64>())?;
        let this = Self { device, rank, near, boxes, memory, book: Mutex::default(), fresh: Mutex::default() };
        this.reserve(terms)?;
        // A mate may send, and then leave, before this rank has made any call.
        for mate in this.near.mates.iter().filter(|mate| mate.pool.is_some() && terms.is_gated) {
            for lane in 0..DIRECT_LANES {
                this.open(End { peer: mate.rank, lane, side: Side::Receiving, width: Width::Narrow }, terms)?;
            }
        }
        Ok(this)
    }

    /// Pinning may wait for the running kernels of this process. If one is another rank's, and waits for this rank,
    /// that never ends. So a rank that has such peers pins what its usual links need before any kernel runs.
    fn reserve(&self, terms: &Terms) -> Result<()> {
        let direct = self.near.mates.iter().filter(|mate| mate.pool.is_some()).count();
        let peers = terms.layout.ranks() as usize - 1 - direct;
        if !terms.has_threads || peers == 0 {
            return Ok(());
        }
        let each_way = DIRECT_LANES * carried_bytes(terms, Width::Narrow) + carried_bytes(terms, Width::Wide);
        unpoisoned(self.book.lock()).pin(self.device, (peers * 2 * each_way).min(MAX_RESERVE_BYTES))
    }

    pub fn pool(&self) -> Option<&Arc<Pool>> {
        self.near.pool.as_ref().map(|own| &own.0)
    }

    /// Where a gated kernel has its copies of the inbox and the outbox, and how many signals of them are in use.
    pub fn mirrors(&self) -> (Address, Address, usize) {
        let start = self.memory.as_ptr().addr();
        (start, start + size_of_val(&*self.boxes.inbox), self.direct() + unpoisoned(self.book.lock()).carried)
    }

    fn direct(&self) -> usize {
        direct_links(self.near.mates.len())
    }

    /// The rank at the other end of the link with this id, if that is direct.
    pub fn mate_of(&self, id: u32) -> Option<Rank> {
        self.near.mates.get(id as usize / direct_links(1)).map(|mate| mate.rank)
    }

    /// The pools of the other ranks in this process and on this GPU.
    pub fn neighbours(&self) -> impl Iterator<Item = (Rank, &Pool)> {
        self.near.mates.iter().filter_map(|mate| match &mate.pool {
            Some(Reached::Thread(pool)) if pool.memory.device() == self.device => Some((mate.rank, &**pool)),
            _ => None,
        })
    }

    /// The place of `peer` among the mates, and its pool, if the links to it are direct.
    fn reached(&self, peer: Rank) -> Option<(usize, &Reached)> {
        let place = self.near.mates.binary_search_by_key(&peer, |mate| mate.rank).ok()?;
        Some((place, self.near.mates[place].pool.as_ref()?))
    }

    pub fn is_direct(&self, peer: Rank) -> bool {
        peer == self.rank || self.reached(peer).is_some()
    }

    pub fn open(&self, mut end: End, terms: &Terms) -> Result<Link> {
        let reached = self.reached(end.peer);
        if reached.is_some() {
            end.width = Width::Narrow;
        }
        let mut book = unpoisoned(self.book.lock());
        if let Some(&known) = book.open.get(&end) {
            return Ok(known);
        }
        let (mut link, relayed) = match reached {
            Some((place, pool)) => self.direct_link(end, place, pool, terms),
            None => self.carried_link(end, &mut book, terms)?,
        };
        link.first_channel = end.first_channel(self.rank, terms);
        if let Some(relayed) = relayed {
            // A gated kernel works from its copies of the boxes.
            let copies = self.memory.as_ptr().addr();
            let boxes = match terms.is_gated {
                true => [copies, copies + size_of_val(&*self.boxes.inbox)],
                false => [self.boxes.inbox.address, self.boxes.outbox.address],
            };
            [link.heard, link.told] = boxes.map(|start| start + relayed.signals * size_of::<Signals>());
            unpoisoned(self.fresh.lock()).push(relayed);
        }
        book.open.insert(end, link);
        Ok(link)
    }

    /// The address of the count with this index.
    fn count(&self, index: usize, terms: &Terms) -> Address {
        let copies = if terms.is_gated { 2 * size_of_val(&*self.boxes.inbox) } else { 0 };
        self.memory.as_ptr().addr() + copies + index * size_of::<u64>()
    }

    fn direct_link(&self, end: End, place: usize, reached: &Reached, terms: &Terms) -> (Link, Option<Relayed>) {
        let (theirs, is_near) = match reached {
            Reached::Thread(pool) => (pool.memory.as_ptr().addr(), pool.memory.device() == self.device),
            Reached::Process(imported) => (imported.as_ptr().addr(), false),
        };
        let own = self.pool().expect("a rank that reaches a pool has one").memory.as_ptr().addr();
        let other_side = if end.side == Side::Sending { Side::Receiving } else { Side::Sending };
        let id = direct_id(place, end.lane, end.side);
        let their_id = direct_id(self.near.mates[place].own_place, end.lane, other_side);
        let slots = terms.direct;
        let signals = slots.channels * size_of::<Signals>();
        let (receiver, its_id) = if end.side == Side::Sending { (theirs, their_id) } else { (own, id) };
        let link = Link {
            heard: own + id * signals,
            told: theirs + their_id * signals,
            slots: receiver + self.direct() * signals + its_id / 2 * slots.channels * slots.channel_bytes(),
            counts: self.count(id * slots.channels, terms),
            slot_stride: (slots.bytes * slots.channels / terms.voices(slots)) as u32,
            channel_stride: slots.channel_bytes() as u32,
            id: id as u32,
            first_channel: 0,
            depth: slots.depth as u8,
            traits: if terms.is_gated { 0 } else { Link::LINES | if is_near { Link::NEAR } else { 0 } },
        };
        let route = Route::Gated { mate: place, signals: their_id };
        (link, terms.is_gated.then_some(Relayed { end, id: link.id, signals: id, voices: 1, route }))
    }

    fn carried_link(&self, end: End, book: &mut Book, terms: &Terms) -> Result<(Link, Option<Relayed>)> {
        let slots = terms.carried(end.width);
        if book.carried == MAX_CARRIED || book.counts + slots.channels > most_carried_channels(terms) {
            let message = format!("a rank's GPU can have {} links through host memory, and no more", book.carried);
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let bytes = carried_bytes(terms, end.width);
        if book.spare.len() < bytes {
            book.pin(self.device, bytes)?;
        }
        let stride = carried_stride(terms, slots);
        let link = Link {
            slots: book.spare.start + PREFIX,
            counts: self.count(self.direct() * terms.channels + book.counts, terms),
            slot_stride: stride as u32,
            channel_stride: (slots.depth * stride) as u32,
            id: (self.direct() + book.carried) as u32,
            depth: slots.depth as u8,
            traits: Link::CARRIED,
            ..bytemuck::Zeroable::zeroed()
        };
        let relayed = Relayed {
            end,
            id: link.id,
            signals: book.signals + if terms.is_gated { self.direct() } else { 0 },
            voices: terms.voices(slots),
            route: Route::Carried { slots: book.spare.start, stride, depth: slots.depth },
        };
        book.spare.start += bytes;
        book.carried += 1;
        book.signals += relayed.voices;
        book.counts += slots.channels;
        Ok((link, Some(relayed)))
    }
}
