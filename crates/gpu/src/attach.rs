//! How the ranks of a communicator find each other's GPUs, by allgathers through the host engine.
//!
//! 1. Each says where it is, in a [`GpuInfo`]. From those it knows the size of its pool, and which of its
//!    *local peers*, the other ranks of its host, are near enough.
//! 2. Each allocates its pool, and gives out a [`PoolHandle`].
//! 3. Each tries to reach its local peers' pools, and says how that went, in its [`Reachability`].

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};

use bytemuck::{Pod, Zeroable};
use tutti_cuda::{Device, Imported, IpcHandle};
use tutti_plan::Rank;
use tutti_plan::gpu::{GpuConfig, GpuLocation, Limits, PeerAccess};
use tutti_runtime::{
    Call, Collective, Communicator, DataType, Error, ErrorKind, Lease, MAX_RANKS_A_HOST, Operation, Result, Settings,
    random,
};
use tutti_settings::Level;
use tutti_topology::{BusId, PathKind};

use crate::layout::Signals;
use crate::links::{self, Links, LocalPeer, LocalPeers};
use crate::memory::{Words, zeroed};
use crate::pool::{OwnPool, Pool, Reached};
use crate::{cuda_error, distance, planner, unpoisoned};

type Show = fn(&Settings) -> String;

/// The settings that decide what a kernel does, beyond those that the ranks compared during bootstrap.
const SHARED: [(&str, Show); 4] = [
    ("gpu_algorithm", |it| it.gpu_algorithm.to_string()),
    ("gpu_protocol", |it| it.gpu_protocol.to_string()),
    ("gpu_wait", |it| it.gpu_wait.to_string()),
    ("gpu_memory", |it| it.gpu_memory.to_string()),
];

/// The pools of this process, by the numbers of their owners' leases, for its other ranks to find.
static POOLS: Mutex<BTreeMap<u64, Weak<Pool>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuInfo {
    process: u64,
    /// The number of the lease that it holds while it may have other ranks' pools open.
    lease: u64,
    gpu: [u8; 16],
    /// Text, padded with zeros.
    bus_id: [u8; 20],
    multiprocessors: u32,
    capability: u32,
    /// The most blocks that it allows, or zero.
    channels: u32,
    settings: [[u8; 8]; SHARED.len()],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PoolHandle {
    has_pool: u64,
    /// Zeros if the pool cannot be exported.
    handle: [u8; 64],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Reachability {
    /// A bit for each rank of the host.
    reached: [u64; MAX_RANKS_A_HOST.div_ceil(64)],
    has_long_stores: u64,
    /// If kernels are gated, the offset of this rank's outbox in its shared heap.
    outbox: u64,
}

impl Reachability {
    fn has_reached(&self, place: usize) -> bool {
        self.reached[place / 64] >> (place % 64) & 1 == 1
    }
}

fn exchange<T: Pod>(communicator: &Communicator, own: T) -> Result<Vec<T>> {
    let mut all = vec![own; communicator.size()];
    let call = Call::new(Collective::Allgather, DataType::U8, Operation::Sum, size_of::<T>());
    // SAFETY: both buffers have the call's size and outlive it, and any bytes are a `T`.
    unsafe { communicator.run(&call.between(&raw const own, all.as_mut_ptr())) }?;
    Ok(all)
}

impl GpuInfo {
    fn new(device: Device, lease: &Lease, channels: Option<u32>, settings: &Settings) -> Result<Self> {
        static PROCESS: OnceLock<u64> = OnceLock::new();
        let process = u64::from_ne_bytes(random()?);
        let digest = |text: String| std::array::from_fn(|at| blake3::hash(text.as_bytes()).as_bytes()[at]);
        let bus_id = tutti_cuda::Site::of(device.ordinal()).map_err(cuda_error)?.bus_id;
        Ok(Self {
            process: *PROCESS.get_or_init(|| process),
            lease: lease.number(),
            gpu: device.uuid().map_err(cuda_error)?,
            bus_id: std::array::from_fn(|at| bus_id.as_bytes().get(at).copied().unwrap_or(0)),
            multiprocessors: device.multiprocessors().map_err(cuda_error)?,
            capability: device.capability().map_err(cuda_error)?,
            channels: channels.into_iter().chain(settings.gpu_channels).min().unwrap_or(0),
            settings: SHARED.map(|(_, show)| digest(show(settings))),
        })
    }

    fn bus_id(&self) -> Result<BusId> {
        Ok(String::from_utf8_lossy(&self.bus_id).trim_end_matches('\0').parse::<BusId>()?)
    }

    /// The path from this rank's GPU to the other's.
    fn path_to(&self, other: &Self, device: Device, settings: &Settings) -> Result<PathKind> {
        if other.gpu == self.gpu {
            return Ok(PathKind::Same);
        }
        // A sandbox may show NVLink to CUDA alone.
        if device.has_nvlink_to(other.gpu).map_err(cuda_error)? {
            return Ok(PathKind::Nvlink);
        }
        // Two parts of one GPU, under MIG, have one address and no peer access.
        let path = distance::path(&*distance::machine(settings)?, self.bus_id()?, other.bus_id()?);
        Ok(if path == PathKind::Same { PathKind::Nodes } else { path })
    }

    /// Tries to reach the pool of the rank that `other` describes. The error says why it cannot.
    fn reach(&self, device: Device, other: &Self, offer: &PoolHandle) -> Result<Reached, String> {
        if offer.has_pool == 0 {
            return Err("that rank allows no peer access".into());
        }
        if other.process != self.process {
            return Imported::new(device, IpcHandle(offer.handle)).map(Reached::Process).map_err(|it| it.to_string());
        }
        let pool = unpoisoned(POOLS.lock()).get(&other.lease).and_then(Weak::upgrade).ok_or("it has gone")?;
        if pool.memory.device() != device {
            device.reach(pool.memory.device()).map_err(|it| it.to_string())?;
        }
        Ok(Reached::Thread(pool))
    }
}

fn compare_settings(infos: &[GpuInfo], rank: usize, settings: &Settings) -> Result<()> {
    for (at, (name, show)) in SHARED.into_iter().enumerate() {
        if let Some(other) = infos.iter().position(|info| info.settings[at] != infos[rank].settings[at]) {
            let message =
                format!("the setting `{name}` is {} on rank {rank}, but differs on rank {other}", show(settings));
            return Err(Error::blaming(other, ErrorKind::Setting, message));
        }
    }
    Ok(())
}

fn peer_access(hosts: &HashMap<u32, Vec<usize>>, reachability: &[Reachability]) -> PeerAccess {
    let mut peer_access = PeerAccess { is_full: true, has_direct: false, has_long_stores: true };
    for ranks in hosts.values() {
        for (place, &rank) in ranks.iter().enumerate() {
            for (other_place, &other) in ranks[..place].iter().enumerate() {
                let is_direct = reachability[rank].has_reached(other_place) && reachability[other].has_reached(place);
                peer_access.is_full &= is_direct;
                peer_access.has_direct |= is_direct;
            }
            peer_access.has_long_stores &= reachability[rank].has_long_stores != 0;
        }
    }
    peer_access
}

/// Another rank of this host, before this one has tried to reach it.
struct Candidate {
    rank: usize,
    /// Its place among the host's ranks.
    place: usize,
    /// The path to its GPU, or why that may not be used.
    path: Result<PathKind, String>,
}

/// What a rank knows after the allgather of [`GpuInfo`].
struct Attachment<'a> {
    communicator: &'a Communicator,
    device: Device,
    infos: Vec<GpuInfo>,
    /// The ranks of each host, by its label.
    hosts: HashMap<u32, Vec<usize>>,
    locations: Vec<GpuLocation>,
    limits: Limits,
}

impl<'a> Attachment<'a> {
    fn new(communicator: &'a Communicator, device: Device, own: GpuInfo) -> Result<Self> {
        let infos = exchange(communicator, own)?;
        compare_settings(&infos, communicator.rank(), communicator.settings())?;
        let mut hosts: HashMap<u32, Vec<usize>> = HashMap::new();
        let mut locations = Vec::new();
        for (rank, (info, host)) in infos.iter().zip(communicator.hosts()).enumerate() {
            hosts.entry(host).or_default().push(rank);
            locations.push(GpuLocation {
                host,
                process: info.process,
                gpu: info.gpu,
                multiprocessors: info.multiprocessors,
            });
        }
        let channels = infos.iter().map(|info| info.channels).filter(|&most| most > 0).min();
        Ok(Self {
            communicator,
            device,
            infos,
            hosts,
            locations,
            limits: planner::limits(communicator.settings(), channels),
        })
    }

    fn own(&self) -> &GpuInfo {
        &self.infos[self.communicator.rank()]
    }

    /// The ranks of this host.
    fn here(&self) -> &[usize] {
        &self.hosts[&self.locations[self.communicator.rank()].host]
    }

    fn config(&self, peer_access: PeerAccess) -> Result<GpuConfig> {
        GpuConfig::new(&self.locations, peer_access, self.limits).map_err(|cause| Error::new(ErrorKind::Setting, cause))
    }

    fn candidates(&self) -> Result<Vec<Candidate>> {
        let settings = self.communicator.settings();
        let gpus = HashSet::<_>::from_iter(self.here().iter().map(|&rank| self.infos[rank].gpu)).len();
        let limit = distance::limit(settings.gpu_peer_distance, gpus, distance::has_amd_processor());
        let judge = |rank: usize| {
            if !settings.gpu_peer_access {
                return Ok(Err("`gpu_peer_access` is false".into()));
            }
            let path = self.own().path_to(&self.infos[rank], self.device, settings)?;
            let too_far = || format!("the path is {path}, and `gpu_peer_distance` allows up to {limit}");
            Ok(if path <= limit { Ok(path) } else { Err(too_far()) })
        };
        let others = self.here().iter().enumerate().filter(|&(_, &rank)| rank != self.communicator.rank());
        others.map(|(place, &rank)| judge(rank).map(|path| Candidate { rank, place, path })).collect()
    }

    /// Makes this rank's pool, if any local peer may use it.
    fn pool(&self, candidates: &[Candidate]) -> Result<Option<OwnPool>> {
        if candidates.iter().all(|it| it.path.is_err()) {
            return Ok(None);
        }
        let config = self.config(PeerAccess { is_full: true, has_direct: true, has_long_stores: true })?;
        let pool = OwnPool::new(zeroed(self.device, config.pool_bytes(candidates.len()))?);
        let watch = |it: &Candidate| self.communicator.watch_lease(it.rank, self.infos[it.rank].lease);
        pool.0.importers.get_or_init(|| candidates.iter().filter_map(watch).collect());
        let mut pools = unpoisoned(POOLS.lock());
        pools.retain(|_, pool| pool.strong_count() > 0);
        pools.insert(self.own().lease, Arc::downgrade(&pool.0));
        Ok(Some(pool))
    }

    /// Tries to reach a local peer's pool, and notes how that went.
    fn reach(&self, candidate: &Candidate, offer: &PoolHandle, found: &mut Reachability) -> Option<Reached> {
        let &Candidate { rank: other, place, ref path } = candidate;
        let info = &self.infos[other];
        match path.clone().and_then(|_| self.own().reach(self.device, info, offer)) {
            Ok(pool) => {
                let capability = self.own().capability;
                let are_alike = capability == info.capability || capability.min(info.capability) >= 90;
                found.has_long_stores &= u64::from(are_alike && matches!(path, Ok(PathKind::Same | PathKind::Nvlink)));
                found.reached[place / 64] |= 1 << (place % 64);
                Some(pool)
            }
            Err(cause) => {
                let rank = self.communicator.rank();
                let line = format_args!("rank {rank} reaches the GPU of rank {other} through host memory: {cause}");
                self.communicator.settings().log(Level::Info, line);
                None
            }
        }
    }
}

/// All ranks call it together. `channels` is a limit on the blocks, besides the setting's.
pub fn attach(communicator: &Communicator, device: Device, channels: Option<u32>) -> Result<(GpuConfig, Links)> {
    warn_of_schedule_files(communicator);
    let lease = Lease::new()?;
    let attachment =
        Attachment::new(communicator, device, GpuInfo::new(device, &lease, channels, communicator.settings())?)?;
    let candidates = attachment.candidates()?;
    let mut near = LocalPeers { local_peers: Vec::new(), lease, pool: attachment.pool(&candidates)? };
    let handle = near.pool.as_ref().and_then(|pool| pool.0.memory.export().ok()).unwrap_or_default().0;
    let offers = exchange(communicator, PoolHandle { has_pool: near.pool.is_some().into(), handle })?;

    let own_place = attachment.here().partition_point(|&other| other < communicator.rank());
    let mut found = Reachability { has_long_stores: 1, ..Reachability::zeroed() };
    for candidate in &candidates {
        near.local_peers.push(LocalPeer {
            rank: candidate.rank as Rank,
            own_place: own_place - usize::from(own_place > candidate.place),
            pool: attachment.reach(candidate, &offers[candidate.rank], &mut found),
            outbox: None,
        });
    }
    let direct = links::direct_links(candidates.len());
    let signals = direct + links::most_proxied(communicator.size());
    let outbox = attachment
        .limits
        .is_gated(&attachment.locations)
        .then(|| Words::<Signals>::public(device, signals))
        .transpose()?;
    if let Some((outbox, place)) = &outbox {
        outbox.iter().for_each(|signals| signals.proxied.store(1, Ordering::Release));
        found.outbox = *place;
    }

    let reachability = exchange(communicator, found)?;
    for local_peer in &mut near.local_peers {
        let other = local_peer.rank as usize;
        local_peer.pool.take_if(|_| !reachability[other].has_reached(own_place));
        if local_peer.pool.is_some() && outbox.is_some() {
            let view = communicator.view(other, reachability[other].outbox, direct * size_of::<Signals>());
            let refusal =
                || Error::blaming(other, ErrorKind::System, format!("cannot map the GPU signals of rank {other}"));
            local_peer.outbox = Some(Words::of_peer(view.ok_or_else(refusal)?));
        }
    }
    let config = attachment.config(peer_access(&attachment.hosts, &reachability))?;
    let links = Links::new(device, communicator.rank() as Rank, &config, near, outbox.map(|(outbox, _)| outbox))?;
    Ok((config, links))
}

/// The barrier that ends attaching. Call it once this rank has made all its allocations.
///
/// Allocating may hold up a kernel of another thread, and a rank's outbox must stay until its local peers have mapped
/// it.
pub fn wait_for_all(communicator: &Communicator) -> Result<()> {
    exchange(communicator, 0_u8).map(drop)
}

fn warn_of_schedule_files(communicator: &Communicator) {
    static WARNED: Once = Once::new();
    let settings = communicator.settings();
    if communicator.rank() == 0 && !settings.schedules.is_empty() {
        let warning = "TUTTI_SCHEDULES is set, but calls in GPU memory run only the built-in algorithms";
        WARNED.call_once(|| settings.log(Level::Warn, format_args!("{warning}")));
    }
}
