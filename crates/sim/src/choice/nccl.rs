//! NCCL's static cost model. Its numbers are NCCL's own and serve only to choose; they are not fitted.
//!
//! NCCL gets each algorithm's channels and their rates from a search of the host's links. [`Search`] has what that
//! finds on hosts whose GPUs are all joined by NVLink.

use tutti_plan::gpu::Protocol::{self, Ll, Ll128, Simple};

use super::{Decision, Request};
use crate::Operation::{self, Allgather, Allreduce, Alltoall, Broadcast, Reduce, ReduceScatter};
use crate::cluster::GBYTE;
use crate::error::{ensure, error};
use crate::schedules::Method::{self, CollnetChain, CollnetDirect, Nvls, NvlsTree, Pat, Ring, Tree};
use crate::schedules::{HostMap, Pattern};
use crate::{Cluster, Gpu, Network, Result};

/// By protocol, the share of a tree's rate at each size from 64 bytes on, doubling, in tenths.
const TREE_TENTHS: [[u8; 23]; 3] = [
    [10, 10, 10, 10, 9, 8, 7, 7, 7, 7, 6, 5, 4, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10],
    [10, 10, 10, 10, 10, 9, 8, 8, 8, 7, 6, 6, 6, 6, 6, 6, 8, 9, 9, 9, 9, 10, 10],
    [9, 9, 9, 9, 9, 9, 9, 8, 7, 6, 6, 5, 5, 5, 5, 6, 7, 8, 7, 7, 8, 9, 9],
];
const MOST_CHANNELS: u32 = 32;

/// Limits in GB/s for a generation of GPU. Those in threes are for one host, two, and more.
struct Caps {
    ll: f64,
    ring_ll128: f64,
    tree_ll128: [f64; 3],
    tree: [f64; 3],
    nvls_tree: [f64; 3],
    nvls_efficiency: f64,
    /// The rings that fill a lone host's NVLinks.
    rings: f64,
}

impl Caps {
    fn of(gpu: Gpu) -> Self {
        let caps = |ll, ring_ll128, tree_ll128, tree, nvls_tree, nvls_efficiency, rings| Self {
            ll,
            ring_ll128,
            tree_ll128,
            tree,
            nvls_tree,
            nvls_efficiency,
            rings,
        };
        match gpu.datasheet().capability {
            ..90 => caps(87.7, 20.0, [20.0; 3], [24.0, 23.6, 17.8], [24.0, 23.6, 17.8], 0.0, 12.0),
            90..100 => caps(141.0, 36.7, [36.7, 36.7, 29.0], [38.7, 41.4, 36.0], [0.0, 57.7, 45.5], 0.85, 12.0),
            _ => caps(282.0, 40.0, [55.6, 31.67, 20.0], [70.0, 42.8, 24.0], [0.0, 96.0, 80.0], 0.74, 16.0),
        }
    }
}

/// Channels, and the GB/s of each within a host and between hosts.
struct Search {
    channels: f64,
    within: f64,
    between: f64,
}

impl Method {
    /// Why NCCL cannot use this for a call.
    pub(crate) fn obstacle(self, operation: Operation, cluster: &Cluster, host_map: &HostMap) -> Option<&'static str> {
        let is_alone = host_map.hosts() == 1;
        let has_blocks = matches!(operation, Allgather | ReduceScatter);
        let is_able = match self {
            Ring => has_blocks || matches!(operation, Allreduce | Broadcast | Reduce),
            Nvls => operation == Allreduce || (has_blocks && is_alone),
            Pat => has_blocks,
            _ => operation == Allreduce,
        };
        let needs_fabric = matches!(self, CollnetChain | CollnetDirect) || (self == Nvls && !is_alone);
        let obstacles = [
            (!is_able, "it does not compute that collective here"),
            (matches!(self, Nvls | NvlsTree) && !cluster.has_nvls(), "these GPUs have no NVSwitch that reduces"),
            (
                matches!(self, Nvls | NvlsTree) && host_map.ranks_per_host > 32 && (has_blocks || !is_alone),
                "it takes at most 32 ranks in an NVLink domain here",
            ),
            (
                matches!(self, Nvls | NvlsTree) && (host_map.ranks_per_host < 3 || host_map.heads() < 2),
                "it needs three ranks and two rails on a host",
            ),
            (is_alone && (needs_fabric || matches!(self, NvlsTree | Pat)), "it needs several hosts"),
            (needs_fabric && !cluster.collnet, "the fabric does not reduce; add --collnet"),
            (needs_fabric && host_map.ranks_per_host > 8, "it takes at most 8 ranks on a host"),
            (self == Pat && host_map.ranks_per_host > 1, "it needs one rank on each host"),
        ];
        obstacles.into_iter().find_map(|(holds, why)| holds.then_some(why))
    }
}

pub(super) fn decide(request: &Request) -> Result<Decision> {
    let Request { cluster, options, host_map, operation, .. } = *request;
    let forced = options.algorithm.as_deref().map(str::parse::<Method>).transpose()?;
    if let Some((method, why)) = forced.and_then(|it| Some((it, it.obstacle(operation, cluster, host_map)?))) {
        return Err(error!("NCCL cannot use {method} for {operation}: {why}"));
    }
    if operation == Alltoall || operation.collective().is_none() {
        return messages(request);
    }
    let model = Model { request, caps: Caps::of(cluster.gpu) };
    let best = model.candidates(forced).min_by(|&one, &other| model.time(one).total_cmp(&model.time(other)));
    best.map(|it| model.decision(it))
        .ok_or_else(|| error!("only NCCL's ring and tree have protocols other than simple"))
}

/// All that NCCL could choose for a call, each with the microseconds that its cost model expects.
pub(super) fn alternatives(request: &Request) -> Result<Vec<(Decision, f64)>> {
    let Request { cluster, options, operation, .. } = *request;
    if operation == Alltoall || operation.collective().is_none() {
        let chosen = messages(request)?;
        let protocols = [Ll, Simple].into_iter().filter(|_| options.protocol.is_none());
        return Ok(protocols.map(|protocol| (Decision { protocol, ..chosen.clone() }, 0.0)).collect());
    }
    let forced = options.algorithm.as_deref().map(str::parse::<Method>).transpose()?;
    let model = Model { request, caps: Caps::of(cluster.gpu) };
    Ok(model.candidates(forced).map(|candidate| (model.decision(candidate), model.time(candidate))).collect())
}

fn messages(request: &Request) -> Result<Decision> {
    let Request { options, host_map, operation, bytes, .. } = *request;
    ensure!(options.protocol != Some(Ll128), "NCCL's sends and receives have no ll128");
    let (peers, each) =
        if operation == Alltoall { (host_map.ranks(), bytes / u64::from(host_map.ranks())) } else { (1, bytes) };
    let channels = if host_map.ranks_per_host > 1 { MOST_CHANNELS } else { (2 * peers).min(MOST_CHANNELS) };
    let protocol = options.protocol.unwrap_or(if each <= 16 << 10 { Ll } else { Simple });
    Ok(Decision { pattern: Pattern::Messages, protocol, channels, threads: 640, segment_bytes: u64::MAX, engine: None })
}

struct Model<'a> {
    request: &'a Request<'a>,
    caps: Caps,
}

impl Model<'_> {
    fn candidates(&self, forced: Option<Method>) -> impl Iterator<Item = (Method, Protocol)> {
        let Request { cluster, options, host_map, operation, .. } = *self.request;
        let methods = Method::ALL.iter().filter(move |it| forced.is_none_or(|forced| forced == **it));
        let able = methods.filter(move |method| method.obstacle(operation, cluster, host_map).is_none());
        able.flat_map(|&method| Protocol::ALL.map(|protocol| (method, protocol))).filter(move |&(method, protocol)| {
            (protocol == Simple || matches!(method, Ring | Tree))
                && options.protocol.map_or(self.allows(protocol), |it| it == protocol)
        })
    }

    fn decision(&self, (method, protocol): (Method, Protocol)) -> Decision {
        let (channels, threads) = self.blocks(method, protocol);
        let segment_bytes = u64::from(channels) << 15;
        Decision { pattern: Pattern::Nccl(method), protocol, channels, threads, segment_bytes, engine: None }
    }

    /// Between hosts, lines need writes that stay whole and in order. LL128's do not where the NIC is behind the CPU,
    /// as on GH200, and EFA's plugin turns both off on A100.
    fn allows(&self, protocol: Protocol) -> bool {
        let is_off = match (self.request.cluster.gpu, self.request.cluster.network) {
            (Gpu::A100, Network::Efa) => protocol != Simple,
            (Gpu::Gh200, _) => protocol == Ll128,
            _ => false,
        };
        !is_off || self.request.host_map.hosts() == 1
    }

    fn search(&self, method: Method) -> Search {
        let Request { cluster, host_map, .. } = *self.request;
        let nvlink = 0.8 * cluster.nvlink_rate() / GBYTE * cluster.reach(host_map.ranks_per_host);
        let port = 0.96 * cluster.port_rate / GBYTE;
        let rails = f64::from(host_map.rails);
        match method {
            Nvls | NvlsTree => {
                let channels = f64::from(host_map.heads().min(MOST_CHANNELS));
                let fastest = if cluster.gpu.is_blackwell() { 90.0 } else { 60.0 };
                Search { channels, within: (nvlink / (channels + 1.0)).min(fastest), between: port }
            }
            _ if host_map.hosts() == 1 => {
                let rate = nvlink / self.caps.rings;
                Search { channels: self.caps.rings, within: rate, between: rate }
            }
            _ => {
                let room = if host_map.ranks_per_host > 1 { nvlink / rails } else { f64::INFINITY };
                let between = port.min(room);
                // A tree sends less between hosts than within them, so its search goes on to raise the rate within.
                let within = if method == Ring { between } else { room.min(2.0 * between) };
                // A ring gets one of an A100's NVLinks.
                let most = if method == Ring && host_map.ranks_per_host > 1 && cluster.gpu == Gpu::A100 {
                    20.0
                } else {
                    f64::INFINITY
                };
                let within = within.min(most);
                let between = between.min(most);
                // Fast channels are split in two. From Hopper on, more than four are split only if they are very fast.
                let is_ampere = cluster.gpu == Gpu::A100;
                let least = if is_ampere || host_map.rails <= 4 { 25.0 } else { 50.0 };
                let split = if between >= least { 2.0 } else { 1.0 };
                Search { channels: rails * split, within: within / split, between: between / split }
            }
        }
    }

    fn steps(&self) -> f64 {
        let ranks = f64::from(self.request.host_map.ranks());
        match self.request.operation {
            Allreduce => 2.0 * (ranks - 1.0),
            Allgather | ReduceScatter => ranks - 1.0,
            _ => ranks,
        }
    }

    /// In GB/s of the buffer.
    fn rate(&self, method: Method, protocol: Protocol) -> f64 {
        let Request { cluster, host_map, operation, bytes, .. } = *self.request;
        let caps = &self.caps;
        let Search { channels, within, between } = self.search(method);
        let hosts = host_map.hosts();
        let ranks_per_host = f64::from(host_map.ranks_per_host);
        let column = hosts.min(3) as usize - 1;
        let ll_cap = [caps.ll, 39.0, 20.4][column];
        let each = match method {
            Nvls | NvlsTree => {
                let gain = if operation == Allreduce { 2.0 } else { (ranks_per_host - 1.0) / ranks_per_host };
                let inside = within * caps.nvls_efficiency * (channels - 1.0) / channels * gain;
                match (method, hosts) {
                    (Nvls, 1) => inside,
                    (Nvls, _) => inside.min(between),
                    _ => inside.min(between * if hosts == 2 { 2.0 } else { 1.0 }).min(caps.nvls_tree[column]),
                }
            }
            _ if hosts <= 2 || matches!(method, CollnetChain | CollnetDirect) => within,
            _ => between,
        };
        let all = channels * each;
        let is_hopper = cluster.gpu.datasheet().capability >= 90;
        let tree = (0.92 * all).min(channels * caps.tree[column]);
        let bus = match (method, protocol) {
            (Ring, Ll) => ll_cap.min(all / 2.0),
            (Ring, Ll128) => (0.92 * all).min(channels * caps.ring_ll128),
            (Tree, Ll) => ll_cap.min(tree / 3.8),
            (Tree, Ll128) => {
                (tree * if hosts == 1 { 7.0 / 9.0 } else { 0.9375 }).min(channels * caps.tree_ll128[column])
            }
            (Tree, Simple) => tree,
            (Pat, _) => 0.75 * all,
            (CollnetDirect, _) => {
                all / f64::midpoint(ranks_per_host / channels, 1.0) * if is_hopper { 0.85 } else { 1.0 }
            }
            _ => all,
        };
        let is_corrected = method == Tree || (method == NvlsTree && cluster.gpu == Gpu::B200);
        let tenths = (bytes >> 6).checked_ilog2().and_then(|size| TREE_TENTHS[protocol as usize].get(size as usize));
        let share = match method {
            _ if method != Ring && operation != Allreduce => 1.0,
            Ring | Nvls | NvlsTree => f64::from(host_map.ranks()) / self.steps(),
            _ => 0.5,
        };
        bus * share * tenths.filter(|_| is_corrected).map_or(1.0, |&tenths| f64::from(tenths) / 10.0)
    }

    fn latency(&self, method: Method, protocol: Protocol) -> f64 {
        let Request { cluster, host_map, operation, bytes, .. } = *self.request;
        // Of the plugins only EFA's states a latency.
        let nic = if cluster.network == Network::Efa { 75.0 } else { 0.0 } * if protocol == Simple { 2.0 } else { 1.0 };
        let hosts = f64::from(host_map.hosts());
        let at = protocol as usize;
        let chain = f64::from(host_map.ranks_per_host - 1);
        let depth = f64::from(host_map.hosts().ilog2());
        let is_alone = host_map.hosts() == 1;
        let tree_hop = [5.0, 8.5, 14.0][at] + nic;
        match method {
            Ring => {
                let base = [6.6, 14.0, 8.4][at];
                let near = [0.6_f64, 1.9, 3.4][at];
                let far = if host_map.ranks_per_host == 1 { tree_hop } else { [2.7, 4.0, 14.0][at] + nic };
                if matches!(operation, Broadcast | Reduce) {
                    return base + if is_alone { near } else { self.steps() * far };
                }
                let crossings = (hosts - 1.0) * if operation == Allreduce { 2.0 } else { 1.0 };
                let overhead = if is_alone { 0.0 } else { [1.0, 1.0, 3.0][at] };
                let latency = base + (self.steps() - crossings) * near.max(overhead) + crossings * far;
                let has_plateau = bytes >= 64 * u64::from(self.channels(Ring)) * u64::from(host_map.ranks());
                latency
                    * if has_plateau && operation == Allreduce && protocol == Simple && !is_alone { 1.4 } else { 1.0 }
            }
            Tree => [6.8, 14.0, 8.4][at] + 2.0 * (chain * [0.6, 1.25, 4.0][at] + depth * tree_hop),
            CollnetDirect => 2.0 * (chain.min(1.0) * 3.7 + 0.4 * chain) + 31.0,
            CollnetChain => 2.0 * chain * 2.8 + 30.0,
            Nvls => 25.0 + if is_alone { 0.0 } else { 18.0 },
            NvlsTree => 25.0 + 2.0 * depth * (20.9 + nic),
            Pat => 8.0 + depth * tree_hop / 3.5 + 2.8 * hosts,
        }
    }

    fn time(&self, (method, protocol): (Method, Protocol)) -> f64 {
        self.latency(method, protocol) + self.request.bytes as f64 / (GBYTE * self.rate(method, protocol))
    }

    /// The search's channels are doubled, so that each of the two trees has them all.
    fn channels(&self, method: Method) -> u32 {
        match method {
            Nvls | NvlsTree if self.request.cluster.gpu.is_blackwell() => MOST_CHANNELS,
            Nvls | NvlsTree => 16,
            _ => (2 * self.search(Ring).channels as u32).min(MOST_CHANNELS),
        }
    }

    /// Small calls get fewer channels, and then fewer threads.
    fn blocks(&self, method: Method, protocol: Protocol) -> (u32, u32) {
        let mut channels = self.channels(method);
        let mut threads = if protocol == Ll128 { 640 } else { 512 };
        if !matches!(method, Ring | Tree) {
            return (channels, 640);
        }
        let ranks = if (method, protocol) == (Ring, Ll) { self.request.host_map.ranks() } else { 1 };
        let worthwhile = u64::from(ranks) * if protocol == Simple { 64 } else { 8 };
        let is_thin = |channels: u32, threads: u32| self.request.bytes < u64::from(channels * threads) * worthwhile;
        while channels > 1 && is_thin(channels, threads) {
            channels -= 1;
        }
        while threads % 128 == 0 && is_thin(channels, threads) {
            threads /= 2;
        }
        // Simple has a warp more, for its fences.
        (channels, if method == Tree { 640 } else { (threads + if protocol == Simple { 32 } else { 0 }).max(96) })
    }
}
