//! Where the slots and signals of each link are.
//!
//! Ranks that reach each other's GPU memory have *direct* links, whose slots are in the receiver's pool. All others
//! have *proxied* links: each end has slots in its own host memory, made when a call first needs them.
//!
//! The proxy thread writes signals for the kernel to the *inbox*, and reads the kernel's signals from the *outbox*.
//! Both are in host memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tutti_cuda::{Device, DeviceMemory, PinnedMemory};
use tutti_plan::Rank;
use tutti_plan::gpu::{DIRECT_LANES, GpuConfig, Slots, Width};
use tutti_runtime::{Error, ErrorKind, Lease, Result};

use crate::layout::{Address, Link, MAX_CHANNELS, Signals};
use crate::memory::{Words, zeroed};
use crate::pool::{OwnPool, Pool, Reached};
use crate::{cuda_error, unpoisoned};

/// A proxied slot starts with this many bytes that hold its header while it travels.
pub const PREFIX: usize = 128;
const MESSAGE_LANE: usize = DIRECT_LANES - 1;
const MAX_PROXIED: usize = 8192;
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
    /// It matters only if the link is proxied.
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

    /// The ring distance from the sender to the receiver, which is the same at both ends.
    pub fn distance(self, rank: Rank, ranks: u32) -> u32 {
        match self.side {
            Side::Sending => (self.peer + ranks - rank) % ranks,
            Side::Receiving => (rank + ranks - self.peer) % ranks,
        }
    }

    /// Messages to different peers start at different channels, so that short ones run side by side.
    pub fn first_channel(self, rank: Rank, config: &GpuConfig) -> u16 {
        if self.lane != MESSAGE_LANE || config.is_gated {
            return 0;
        }
        let ranks = config.layout.ranks();
        let stride = (config.channels / ranks as usize).max(1);
        (self.distance(rank, ranks) as usize * stride % config.channels) as u16
    }
}

/// Another rank of this host.
pub struct LocalPeer {
    pub rank: Rank,
    /// This rank's index in that rank's list of local peers.
    pub own_place: usize,
    pub pool: Option<Reached>,
    /// That rank's outbox, if kernels are gated.
    pub outbox: Option<Words<Signals>>,
}

/// The GPU memory that a rank shares with its local peers. The fields are dropped in this order: the rank closes its
/// peers' pools, releases its lease to tell them, and only then drops its own pool.
pub struct LocalPeers {
    /// In rank order.
    pub local_peers: Vec<LocalPeer>,
    pub lease: Lease,
    pub pool: Option<OwnPool>,
}

/// The signals that pass through the proxy, in host memory.
pub struct ProxySignals {
    pub inbox: Words<Signals>,
    pub outbox: Words<Signals>,
}

/// A link that the proxy serves.
#[derive(Clone, Copy)]
pub struct StagedLink {
    pub end: End,
    pub id: u32,
    /// The index of its first channel in the inbox and outbox, and how many channels it has there.
    pub signals: usize,
    pub signal_sets: usize,
    pub route: Route,
}

#[derive(Clone, Copy)]
pub enum Route {
    /// The first channel's first slot with its prefix, the bytes from one slot to the next, and a channel's slots.
    Proxied { slots: Address, stride: usize, depth: usize },
    /// The local peer, and the index of the other end in its outbox.
    Gated { local_peer: usize, signals: usize },
}

#[derive(Default)]
struct LinkTable {
    open: HashMap<End, Link>,
    /// How many proxied links there are, and how many signals and counts they have.
    proxied: usize,
    signals: usize,
    counts: usize,
    pinned: Vec<PinnedMemory>,
    /// What is unused of the last of those.
    spare: std::ops::Range<Address>,
}

impl LinkTable {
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
    pub near: LocalPeers,
    pub proxy_signals: ProxySignals,
    /// A gated kernel's copies of the inbox and outbox, and then each block's count for each link.
    memory: DeviceMemory,
    table: Mutex<LinkTable>,
    /// The links that the proxy has yet to adopt. They have a lock of their own, because `table` is locked during calls
    /// into CUDA and the proxy must not wait for those.
    pub fresh: Mutex<Vec<StagedLink>>,
}

/// The id of a direct link, which is also its index among the signals of a pool, or of a gated rank's inbox and outbox.
fn direct_id(local_peer: usize, lane: usize, side: Side) -> usize {
    (local_peer * DIRECT_LANES + lane) * 2 + side as usize
}

/// How many direct links a rank with so many local peers can have.
pub fn direct_links(local_peers: usize) -> usize {
    direct_id(local_peers, 0, Side::Sending)
}

/// How many proxied links a rank can have: each way, a narrow one for each lane and a wide one for each of a
/// collective's.
pub fn most_proxied(ranks: usize) -> usize {
    (ranks * 2 * (DIRECT_LANES + MESSAGE_LANE)).min(MAX_PROXIED)
}

/// How many channels all those links have together.
fn most_proxied_channels(config: &GpuConfig) -> usize {
    let links = most_proxied(config.layout.ranks() as usize);
    links * config.proxied(Width::Narrow).channels + links.min(MAX_WIDE) * config.proxied(Width::Wide).channels
}

/// The bytes from one proxied slot to the next. Gated blocks share each.
fn proxied_stride(config: &GpuConfig, slots: Slots) -> usize {
    PREFIX + slots.bytes * slots.channels / config.signal_sets(slots)
}

fn proxied_bytes(config: &GpuConfig, width: Width) -> usize {
    let slots = config.proxied(width);
    config.signal_sets(slots) * slots.depth * proxied_stride(config, slots)
}

impl Links {
    /// A gated rank passes in `outbox`. It was allocated earlier, so that the local peers could learn where it is.
    pub fn new(
        device: Device,
        rank: Rank,
        config: &GpuConfig,
        near: LocalPeers,
        outbox: Option<Words<Signals>>,
    ) -> Result<Self> {
        let proxied_channels = if config.uses_proxy { most_proxied_channels(config) } else { 0 };
        let signals = outbox.as_ref().map_or(proxied_channels, |outbox| outbox.len());
        let outbox = outbox.map_or_else(|| Words::private(device, signals), Ok)?;
        let proxy_signals = ProxySignals { inbox: Words::private(device, signals)?, outbox };
        let copies = if config.is_gated { 2 * signals * size_of::<Signals>() } else { 0 };
        let counts = direct_links(near.local_peers.len()) * config.channels + proxied_channels;
        let memory = zeroed(device, copies + counts * size_of::<u64>())?;
        let this = Self { device, rank, near, proxy_signals, memory, table: Mutex::default(), fresh: Mutex::default() };
        this.reserve(config)?;
        // A local peer may send, and then leave, before this rank has made any call.
        for local_peer in this.near.local_peers.iter().filter(|local_peer| local_peer.pool.is_some() && config.is_gated)
        {
            for lane in 0..DIRECT_LANES {
                this.open(End { peer: local_peer.rank, lane, side: Side::Receiving, width: Width::Narrow }, config)?;
            }
        }
        Ok(this)
    }

    /// Pinning may wait for the running kernels of this process. If one is another rank's, and waits for this rank,
    /// that never ends. So a rank that has such peers pins what its usual links need before any kernel runs.
    fn reserve(&self, config: &GpuConfig) -> Result<()> {
        let direct = self.near.local_peers.iter().filter(|local_peer| local_peer.pool.is_some()).count();
        let peers = config.layout.ranks() as usize - 1 - direct;
        if !config.has_threads || peers == 0 {
            return Ok(());
        }
        let each_way = DIRECT_LANES * proxied_bytes(config, Width::Narrow) + proxied_bytes(config, Width::Wide);
        unpoisoned(self.table.lock()).pin(self.device, (peers * 2 * each_way).min(MAX_RESERVE_BYTES))
    }

    pub fn pool(&self) -> Option<&Arc<Pool>> {
        self.near.pool.as_ref().map(|own| &own.0)
    }

    /// Where a gated kernel has its copies of the inbox and the outbox, and how many signals of them are in use.
    pub fn mirrors(&self) -> (Address, Address, usize) {
        let start = self.memory.as_ptr().addr();
        (start, start + size_of_val(&*self.proxy_signals.inbox), self.direct() + unpoisoned(self.table.lock()).proxied)
    }

    fn direct(&self) -> usize {
        direct_links(self.near.local_peers.len())
    }

    /// The rank at the other end of the link with this id, if that is direct.
    pub fn local_peer_of(&self, id: u32) -> Option<Rank> {
        self.near.local_peers.get(id as usize / direct_links(1)).map(|local_peer| local_peer.rank)
    }

    /// The pools of the other ranks in this process and on this GPU.
    pub fn neighbours(&self) -> impl Iterator<Item = (Rank, &Pool)> {
        self.near.local_peers.iter().filter_map(|local_peer| match &local_peer.pool {
            Some(Reached::Thread(pool)) if pool.memory.device() == self.device => Some((local_peer.rank, &**pool)),
            _ => None,
        })
    }

    /// The place of `peer` among the local peers, and its pool, if the links to it are direct.
    fn reached(&self, peer: Rank) -> Option<(usize, &Reached)> {
        let place = self.near.local_peers.binary_search_by_key(&peer, |local_peer| local_peer.rank).ok()?;
        Some((place, self.near.local_peers[place].pool.as_ref()?))
    }

    pub fn is_direct(&self, peer: Rank) -> bool {
        peer == self.rank || self.reached(peer).is_some()
    }

    pub fn open(&self, mut end: End, config: &GpuConfig) -> Result<Link> {
        let reached = self.reached(end.peer);
        if reached.is_some() {
            end.width = Width::Narrow;
        }
        let mut table = unpoisoned(self.table.lock());
        if let Some(&known) = table.open.get(&end) {
            return Ok(known);
        }
        let (mut link, proxied) = match reached {
            Some((place, pool)) => self.direct_link(end, place, pool, config),
            None => self.proxied_link(end, &mut table, config)?,
        };
        link.first_channel = end.first_channel(self.rank, config);
        if let Some(proxied) = proxied {
            // A gated kernel works from its copies of the inbox and outbox.
            let copies = self.memory.as_ptr().addr();
            let proxy_signals = match config.is_gated {
                true => [copies, copies + size_of_val(&*self.proxy_signals.inbox)],
                false => [self.proxy_signals.inbox.address, self.proxy_signals.outbox.address],
            };
            [link.heard, link.told] = proxy_signals.map(|start| start + proxied.signals * size_of::<Signals>());
            unpoisoned(self.fresh.lock()).push(proxied);
        }
        table.open.insert(end, link);
        Ok(link)
    }

    /// The address of the count with this index.
    fn count(&self, index: usize, config: &GpuConfig) -> Address {
        let copies = if config.is_gated { 2 * size_of_val(&*self.proxy_signals.inbox) } else { 0 };
        self.memory.as_ptr().addr() + copies + index * size_of::<u64>()
    }

    fn direct_link(&self, end: End, place: usize, reached: &Reached, config: &GpuConfig) -> (Link, Option<StagedLink>) {
        let (theirs, is_near) = match reached {
            Reached::Thread(pool) => (pool.memory.as_ptr().addr(), pool.memory.device() == self.device),
            Reached::Process(imported) => (imported.as_ptr().addr(), false),
        };
        let own = self.pool().expect("a rank that reaches a pool has one").memory.as_ptr().addr();
        let other_side = if end.side == Side::Sending { Side::Receiving } else { Side::Sending };
        let id = direct_id(place, end.lane, end.side);
        let their_id = direct_id(self.near.local_peers[place].own_place, end.lane, other_side);
        let slots = config.direct;
        let signals = slots.channels * size_of::<Signals>();
        let (receiver, its_id) = if end.side == Side::Sending { (theirs, their_id) } else { (own, id) };
        let link = Link {
            heard: own + id * signals,
            told: theirs + their_id * signals,
            slots: receiver + self.direct() * signals + its_id / 2 * slots.channels * slots.channel_bytes(),
            counts: self.count(id * slots.channels, config),
            slot_stride: (slots.bytes * slots.channels / config.signal_sets(slots)) as u32,
            channel_stride: slots.channel_bytes() as u32,
            id: id as u32,
            first_channel: 0,
            depth: slots.depth as u8,
            traits: if config.is_gated { 0 } else { Link::LINES | if is_near { Link::NEAR } else { 0 } },
        };
        let route = Route::Gated { local_peer: place, signals: their_id };
        (link, config.is_gated.then_some(StagedLink { end, id: link.id, signals: id, signal_sets: 1, route }))
    }

    fn proxied_link(&self, end: End, table: &mut LinkTable, config: &GpuConfig) -> Result<(Link, Option<StagedLink>)> {
        let slots = config.proxied(end.width);
        if table.proxied == MAX_PROXIED || table.counts + slots.channels > most_proxied_channels(config) {
            let message = format!("a rank's GPU can have {} links through host memory, and no more", table.proxied);
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let bytes = proxied_bytes(config, end.width);
        if table.spare.len() < bytes {
            table.pin(self.device, bytes)?;
        }
        let stride = proxied_stride(config, slots);
        let link = Link {
            slots: table.spare.start + PREFIX,
            counts: self.count(self.direct() * config.channels + table.counts, config),
            slot_stride: stride as u32,
            channel_stride: (slots.depth * stride) as u32,
            id: (self.direct() + table.proxied) as u32,
            depth: slots.depth as u8,
            traits: Link::PROXIED,
            ..bytemuck::Zeroable::zeroed()
        };
        let proxied = StagedLink {
            end,
            id: link.id,
            signals: table.signals + if config.is_gated { self.direct() } else { 0 },
            signal_sets: config.signal_sets(slots),
            route: Route::Proxied { slots: table.spare.start, stride, depth: slots.depth },
        };
        table.spare.start += bytes;
        table.proxied += 1;
        table.signals += proxied.signal_sets;
        table.counts += slots.channels;
        Ok((link, Some(proxied)))
    }
}
