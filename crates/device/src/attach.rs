//! How the ranks of a communicator find each other's GPUs: two allgathers through the host engine.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use bytemuck::{Pod, Zeroable};
use tutti_driver::{Device, Imported, IpcHandle};
use tutti_plan::Rank;
use tutti_plan::gpu::{Site, Survey, Terms};
use tutti_runtime::{
    Call, Collective, Communicator, DataType, Error, ErrorKind, MAX_RANKS_A_HOST, Operation, Result, Settings, random,
};

use crate::layout::Signals;
use crate::links::{self, Links, Mate, Pool, Reached};
use crate::memory::{Words, zeroed};
use crate::{choice, cuda_error, unpoisoned};

type Show = fn(&Settings) -> String;

/// The settings that decide what a kernel does, beyond those that the ranks compared when they met.
const SHARED: [(&str, Show); 6] = [
    ("gpu_algorithm", |it| it.gpu_algorithm.to_string()),
    ("gpu_protocol", |it| it.gpu_protocol.to_string()),
    ("gpu_wait", |it| it.gpu_wait.to_string()),
    ("gpu_peer_access", |it| it.gpu_peer_access.to_string()),
    ("gpu_channels", |it| it.gpu_channels.map_or("unset".into(), |channels| channels.to_string())),
    ("gpu_memory", |it| it.gpu_memory.to_string()),
];

/// The pools of this process, by their tokens, for its other ranks to find.
static POOLS: Mutex<BTreeMap<u64, Weak<Pool>>> = Mutex::new(BTreeMap::new());

/// What a rank says first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    process: u64,
    gpu: [u8; 16],
    multiprocessors: u32,
    capability: u32,
    /// The token of its pool, or zero if it has none.
    pool: u64,
    /// Zeros if the pool cannot be exported.
    handle: [u8; 64],
    settings: [[u8; 8]; SHARED.len()],
}

/// What it says once it has tried to reach the pools of its host.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Findings {
    /// A bit for each rank of the host.
    reached: [u64; MAX_RANKS_A_HOST.div_ceil(64)],
    has_long_stores: u64,
    outbox: u64,
}

impl Findings {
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

impl Card {
    fn new(device: Device, pool: Option<&Arc<Pool>>, settings: &Settings) -> Result<Self> {
        static PROCESS: OnceLock<u64> = OnceLock::new();
        let token = u64::from_ne_bytes(random()?) | 1;
        let mut pools = unpoisoned(POOLS.lock());
        pools.retain(|_, pool| pool.strong_count() > 0);
        pools.extend(pool.map(|pool| (token, Arc::downgrade(pool))));
        let digest = |text: String| std::array::from_fn(|at| blake3::hash(text.as_bytes()).as_bytes()[at]);
        Ok(Self {
            process: *PROCESS.get_or_init(|| token),
            gpu: device.uuid().map_err(cuda_error)?,
            multiprocessors: device.multiprocessors().map_err(cuda_error)?,
            capability: device.capability().map_err(cuda_error)?,
            pool: pool.map_or(0, |_| token),
            handle: pool.and_then(|pool| pool.memory.export().ok()).unwrap_or_default().0,
            settings: SHARED.map(|(_, show)| digest(show(settings))),
        })
    }

    /// Tries to reach the pool of the rank with the `other` card.
    fn reach(&self, device: Device, other: &Self) -> std::result::Result<Reached, String> {
        if other.process != self.process {
            return Imported::new(device, IpcHandle(other.handle)).map(Reached::Process).map_err(|it| it.to_string());
        }
        let pool = unpoisoned(POOLS.lock()).get(&other.pool).and_then(Weak::upgrade).ok_or("it has gone")?;
        if pool.memory.device() != device {
            device.reach(pool.memory.device()).map_err(|it| it.to_string())?;
        }
        Ok(Reached::Thread(pool))
    }
}

fn compare_settings(cards: &[Card], rank: usize, settings: &Settings) -> Result<()> {
    for (at, (name, show)) in SHARED.into_iter().enumerate() {
        if let Some(other) = cards.iter().position(|card| card.settings[at] != cards[rank].settings[at]) {
            let message =
                format!("the setting `{name}` is {} on rank {rank}, but differs on rank {other}", show(settings));
            return Err(Error::blaming(other, ErrorKind::Setting, message));
        }
    }
    Ok(())
}

fn survey(hosts: &HashMap<u32, Vec<usize>>, findings: &[Findings]) -> Survey {
    let mut survey = Survey { is_whole: true, has_direct: false, has_long_stores: true };
    for ranks in hosts.values() {
        for (place, &rank) in ranks.iter().enumerate() {
            for (other_place, &other) in ranks[..place].iter().enumerate() {
                let is_direct = findings[rank].has_reached(other_place) && findings[other].has_reached(place);
                survey.is_whole &= is_direct;
                survey.has_direct |= is_direct;
            }
            survey.has_long_stores &= findings[rank].has_long_stores != 0;
        }
    }
    survey
}

/// All ranks call it together.
pub fn attach(communicator: &Communicator, device: Device) -> Result<(Terms, Links)> {
    let (settings, rank, labels) = (communicator.settings(), communicator.rank(), communicator.hosts());
    let mut hosts: HashMap<u32, Vec<usize>> = HashMap::new();
    labels.iter().enumerate().for_each(|(rank, &host)| hosts.entry(host).or_default().push(rank));
    let here = &hosts[&labels[rank]];
    let own_place = here.partition_point(|&other| other < rank);
    let others = || here.iter().copied().enumerate().filter(|&(_, other)| other != rank);

    let limits = choice::limits(settings);
    let memory = (here.len() > 1 && settings.gpu_peer_access).then(|| zeroed(device, limits.budget().0));
    let pool = memory.transpose()?.map(|memory| Arc::new(Pool { memory, stream: 0.into(), queued: 0.into() }));
    let own = Card::new(device, pool.as_ref(), settings)?;
    let cards = exchange(communicator, own)?;
    compare_settings(&cards, rank, settings)?;
    let site = |(card, &host): (&Card, &u32)| Site {
        host,
        process: card.process,
        gpu: card.gpu,
        multiprocessors: card.multiprocessors,
    };
    let sites: Vec<_> = cards.iter().zip(&labels).map(site).collect();

    let (mut found, mut mates) = (Findings { has_long_stores: 1, ..Findings::zeroed() }, Vec::new());
    for (place, other) in others() {
        let card = &cards[other];
        let pool = pool.as_ref().and_then(|_| {
            let log = |cause: &String| {
                let line = format_args!("rank {rank} reaches the GPU of rank {other} through host memory: {cause}");
                settings.log(tutti_settings::Level::Info, line);
            };
            own.reach(device, card).inspect_err(log).ok()
        });
        if pool.is_some() {
            found.reached[place / 64] |= 1 << (place % 64);
            let are_alike = own.capability == card.capability || own.capability.min(card.capability) >= 90;
            let is_safe = card.gpu == own.gpu || (are_alike && device.has_nvlink_to(card.gpu).map_err(cuda_error)?);
            found.has_long_stores &= u64::from(is_safe);
        }
        mates.push(Mate {
            rank: other as Rank,
            own_place: own_place - usize::from(own_place > place),
            pool,
            outbox: None,
        });
    }
    let (direct, carried) = links::capacity(mates.len(), labels.len());
    let outbox = limits.is_gated(&sites).then(|| Words::<Signals>::public(device, direct + carried)).transpose()?;
    if let Some((outbox, place)) = &outbox {
        outbox.iter().for_each(|signals| signals.relayed.store(1, Ordering::Release));
        found.outbox = *place;
    }

    let findings = exchange(communicator, found)?;
    for (mate, (_, other)) in mates.iter_mut().zip(others()) {
        mate.pool.take_if(|_| !findings[other].has_reached(own_place));
        if mate.pool.is_some() && outbox.is_some() {
            let view = communicator.view(other, findings[other].outbox, direct * size_of::<Signals>());
            let refusal =
                || Error::blaming(other, ErrorKind::System, format!("cannot map the GPU signals of rank {other}"));
            mate.outbox = Some(Words::of_peer(view.ok_or_else(refusal)?));
        }
    }
    let terms =
        Terms::new(&sites, survey(&hosts, &findings), limits).map_err(|cause| Error::new(ErrorKind::Setting, cause))?;
    let links = Links::new(device, &terms, pool, mates, outbox.map(|(outbox, _)| outbox))?;
    // Allocating may hold up a kernel of another thread, and a rank's outbox must stay until its mates have mapped it.
    exchange(communicator, 0_u8)?;
    Ok((terms, links))
}
