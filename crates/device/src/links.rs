//! Where the slots and signals of each link are.
//!
//! Ranks that reach each other's GPU memory have *direct* links, whose slots are in the receiver's pool. All others
//! have *carried* links: each end has slots in its own host memory, made when a call first needs them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use tutti_driver::{Device, DeviceMemory, Imported, PinnedMemory};
use tutti_plan::Rank;
use tutti_plan::gpu::{DIRECT_LANES, Terms};
use tutti_runtime::{Error, ErrorKind, Result};

use crate::layout::{Address, Link, SLOTS, Signals};
use crate::memory::{Words, zeroed};
use crate::{cuda_error, unpoisoned};

/// A carried slot starts with this many bytes that hold its header while it travels.
pub const PREFIX: usize = 128;
const MESSAGE_LANE: usize = DIRECT_LANES - 1;
const MAX_CARRIED: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Side {
    Sending,
    Receiving,
}

/// Names this rank's end of a link.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct End {
    pub peer: Rank,
    pub lane: usize,
    pub side: Side,
}

impl End {
    /// For the `nth` lane in which a schedule has this rank send to, or receive from, `peer`.
    pub fn of_collectives(peer: Rank, nth: usize, side: Side) -> Self {
        Self { peer, lane: nth + usize::from(nth >= MESSAGE_LANE), side }
    }

    pub fn of_messages(peer: Rank, side: Side) -> Self {
        Self { peer, lane: MESSAGE_LANE, side }
    }
}

/// A rank's direct links: their signals, and then the slots of those that it receives on.
pub struct Pool {
    pub memory: DeviceMemory,
    /// The stream of the rank's last collective, and how many it has queued, for the threads on its GPU to see.
    pub stream: AtomicUsize,
    pub queued: AtomicU64,
}

/// Another rank's pool.
pub enum Reached {
    Thread(Arc<Pool>),
    Process(Imported),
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

/// The signals that pass through the monitor, in host memory.
pub struct Boxes {
    pub inbox: Words<Signals>,
    pub outbox: Words<Signals>,
}

/// A link that the monitor serves.
#[derive(Clone, Copy)]
pub struct Relayed {
    pub end: End,
    pub id: u32,
    /// The index of its first channel in the boxes.
    pub signals: usize,
    pub route: Route,
}

#[derive(Clone, Copy)]
pub enum Route {
    /// The first channel's first slot with its prefix, and the bytes from one slot to the next.
    Carried { slots: Address, stride: usize },
    /// The mate, and the index of the other end in its outbox.
    Gated { mate: usize, signals: usize },
}

#[derive(Default)]
struct Book {
    open: HashMap<End, Link>,
    carried: Vec<PinnedMemory>,
}

pub struct Links {
    device: Device,
    pub pool: Option<Arc<Pool>>,
    /// In rank order.
    pub mates: Vec<Mate>,
    pub boxes: Boxes,
    /// A gated kernel's copies of the inbox and outbox, and then each block's count for each link.
    memory: DeviceMemory,
    most_carried: usize,
    book: Mutex<Book>,
    /// The links that the monitor has yet to take on. It must not wait for the book, which is held during calls into CUDA.
    pub fresh: Mutex<Vec<Relayed>>,
}

/// The id of a direct link, which is also its place among the signals of a pool or of a gated rank's boxes.
fn direct_id(mate: usize, lane: usize, side: Side) -> usize {
    (mate * DIRECT_LANES + lane) * 2 + side as usize
}

/// How many links a rank with `mates` mates can have: direct ones, and carried ones.
pub fn capacity(mates: usize, ranks: usize) -> (usize, usize) {
    (direct_id(mates, 0, Side::Sending), (ranks * 2 * (DIRECT_LANES + 1)).min(MAX_CARRIED))
}

impl Links {
    /// A gated rank brings its outbox, since its mates have had to learn where that is.
    pub fn new(
        device: Device,
        terms: &Terms,
        pool: Option<Arc<Pool>>,
        mates: Vec<Mate>,
        outbox: Option<Words<Signals>>,
    ) -> Result<Self> {
        let (direct, most_carried) = capacity(mates.len(), terms.layout.ranks() as usize);
        let signals = outbox.as_ref().map_or(most_carried * terms.channels, |outbox| outbox.len());
        let outbox = outbox.map_or_else(|| Words::private(device, signals), Ok)?;
        let boxes = Boxes { inbox: Words::private(device, signals)?, outbox };
        let copies = if terms.is_gated { 2 * signals * size_of::<Signals>() } else { 0 };
        let memory = zeroed(device, copies + (direct + most_carried) * terms.channels * size_of::<u64>())?;
        let this =
            Self { device, pool, mates, boxes, memory, most_carried, book: Mutex::default(), fresh: Mutex::default() };
        // A mate may send, and then leave, before this rank has made any call.
        for mate in this.mates.iter().filter(|mate| mate.pool.is_some() && terms.is_gated) {
            (0..DIRECT_LANES).try_for_each(|lane| {
                this.open(End { peer: mate.rank, lane, side: Side::Receiving }, terms).map(drop)
            })?;
        }
        Ok(this)
    }

    /// Where a gated kernel has its copies of the inbox and the outbox, and how many signals of them are in use.
    pub fn mirrors(&self) -> (Address, Address, usize) {
        let (start, used) = (self.memory.as_ptr().addr(), self.direct() + unpoisoned(self.book.lock()).carried.len());
        (start, start + size_of_val(&*self.boxes.inbox), used)
    }

    fn direct(&self) -> usize {
        capacity(self.mates.len(), 0).0
    }

    /// The rank at the other end of the link with this id, if that is direct.
    pub fn mate_of(&self, id: u32) -> Option<Rank> {
        self.mates.get(id as usize / direct_id(1, 0, Side::Sending)).map(|mate| mate.rank)
    }

    /// The pools of the other ranks in this process and on this GPU.
    pub fn neighbours(&self) -> impl Iterator<Item = (Rank, &Pool)> {
        self.mates.iter().filter_map(|mate| match &mate.pool {
            Some(Reached::Thread(pool)) if pool.memory.device() == self.device => Some((mate.rank, &**pool)),
            _ => None,
        })
    }

    pub fn open(&self, end: End, terms: &Terms) -> Result<Link> {
        let mut book = unpoisoned(self.book.lock());
        if let Some(&known) = book.open.get(&end) {
            return Ok(known);
        }
        let mate =
            self.mates.binary_search_by_key(&end.peer, |mate| mate.rank).ok().filter(|_| end.lane < DIRECT_LANES);
        let (mut link, route) = match mate.and_then(|mate| self.direct_link(end, mate, terms)) {
            Some(direct) => direct,
            None => self.carried_link(&mut book, terms)?,
        };
        let (id, mut counts) = (link.id as usize, self.memory.as_ptr().addr());
        let signals = if terms.is_gated { id } else { id.saturating_sub(self.direct()) * terms.channels };
        if let Some(route) = route {
            let (mut inbox, mut outbox) = (self.boxes.inbox.address, self.boxes.outbox.address);
            if terms.is_gated {
                let bytes = size_of_val(&*self.boxes.inbox);
                (inbox, outbox, counts) = (counts, counts + bytes, counts + 2 * bytes);
            }
            [link.heard, link.told] = [inbox, outbox].map(|start| start + signals * size_of::<Signals>());
            unpoisoned(self.fresh.lock()).push(Relayed { end, id: link.id, signals, route });
        }
        link.counts = counts + id * terms.channels * size_of::<u64>();
        book.open.insert(end, link);
        Ok(link)
    }

    fn direct_link(&self, end: End, place: usize, terms: &Terms) -> Option<(Link, Option<Route>)> {
        let mate = &self.mates[place];
        let (theirs, is_near) = match mate.pool.as_ref()? {
            Reached::Thread(pool) => (pool.memory.as_ptr(), pool.memory.device() == self.device),
            Reached::Process(imported) => (imported.as_ptr(), false),
        };
        let (own, theirs) = (self.pool.as_ref()?.memory.as_ptr().addr(), theirs.addr());
        let other_side = if end.side == Side::Sending { Side::Receiving } else { Side::Sending };
        let (id, their_id) = (direct_id(place, end.lane, end.side), direct_id(mate.own_place, end.lane, other_side));
        let signals = terms.channels * size_of::<Signals>();
        let (receiver, its_id) = if end.side == Side::Sending { (theirs, their_id) } else { (own, id) };
        let link = Link {
            heard: own + id * signals,
            told: theirs + their_id * signals,
            slots: receiver + self.direct() * signals + its_id / 2 * terms.channels * terms.channel_bytes(),
            counts: 0,
            slot_stride: (terms.slot_bytes * terms.channels / terms.voices()) as u32,
            channel_stride: terms.channel_bytes() as u32,
            id: id as u32,
            traits: if terms.is_gated { 0 } else { Link::LINES | if is_near { Link::NEAR } else { 0 } },
        };
        Some((link, terms.is_gated.then_some(Route::Gated { mate: place, signals: their_id })))
    }

    fn carried_link(&self, book: &mut Book, terms: &Terms) -> Result<(Link, Option<Route>)> {
        if book.carried.len() == self.most_carried {
            let message = format!("a rank's GPU can have {} links through host memory, and no more", self.most_carried);
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let stride = PREFIX + terms.slot_bytes * terms.channels / terms.voices();
        let memory = PinnedMemory::new(self.device, terms.voices() * SLOTS * stride).map_err(cuda_error)?;
        let slots = memory.as_ptr().addr();
        let link = Link {
            slots: slots + PREFIX,
            slot_stride: stride as u32,
            channel_stride: (SLOTS * stride) as u32,
            id: (self.direct() + book.carried.len()) as u32,
            traits: Link::CARRIED,
            ..bytemuck::Zeroable::zeroed()
        };
        book.carried.push(memory);
        Ok((link, Some(Route::Carried { slots, stride })))
    }
}
