//! What hops and bytes cost in one call. Both fidelities take their physics from here.

use std::ops::{Add, Mul};

use tutti_plan::gpu::{Model, Protocol};

use crate::choice::{Decision, Engine, Request};
use crate::cluster::{GBYTE, MEDIA};
use crate::graph::{FABRIC_SWITCH, Message, NVSWITCH};
use crate::schedules::{Method, Pattern};
use crate::{Cluster, Constants, Gpu, Network, Operation};

/// The most segments that are told apart. More would shorten a call by under 2 % for each stage.
const MOST_SEGMENTS: u64 = 64;
/// The payload of one of NCCL's slots, by protocol.
const SLOT_BYTES: [f64; 3] = [32_768.0, 576_000.0, 524_288.0];

/// LL128's hop in a chain as a share of its hop in a ring, as in NCCL's own table of latencies.
const CHAIN_LL128_HOP: f64 = 1.25 / 1.9;

/// The slots of one of NCCL's links.
const SLOTS: f64 = 8.0;

/// Measured rings show LL128's gap only where a channel's message is about this long. It grows up to there.
const FULL_GAP_BYTES: f64 = 32_768.0;

/// Up to about this size a NIC sends a message without a handshake.
const EAGER_BYTES: f64 = 8192.0;

/// An estimate of what one core copies from main memory, which is where a GPU leaves its data.
const COPY_GBYTE: f64 = 12.0;

/// How Tutti's latency is shared out along a chain: a hop between hosts counts for so many within a host.
const FAR_OVER_NEAR: f64 = 6.0;

#[derive(Clone, Copy)]
enum Hop {
    Near,
    Far,
    Nvswitch,
    /// Further costs of a hop that passes on what it receives.
    NearRelay,
    FarRelay,
    /// A message to another host that is posted earlier.
    Post,
    /// A microsecond in cables.
    Delay,
    /// A message that a rank must have before it passes one on to another host.
    Input,
}

/// How many kinds of [`Hop`] there are.
pub(crate) const HOPS: usize = 8;

/// How many of each [`Hop`] a chain of messages has.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hops(pub [f32; HOPS]);

impl Hops {
    /// `ends` are the message's GPUs.
    pub fn of(message: &Message, ends: [u32; 2], cluster: &Cluster, delay_us: f64) -> Self {
        let mut hops = Self::default();
        let mut count = |hop: Hop, amount: f32| hops.0[hop as usize] = amount;
        let relays = f32::from(message.inputs.min(1));
        count(Hop::Delay, delay_us as f32);
        if ends.contains(&NVSWITCH) {
            count(Hop::Nvswitch, 1.0);
        } else if ends.contains(&FABRIC_SWITCH) || cluster.host(ends[0]) != cluster.host(ends[1]) {
            count(Hop::Far, 1.0);
            count(Hop::FarRelay, relays);
            count(Hop::Input, message.inputs.into());
            count(Hop::Post, message.queued);
        } else {
            count(Hop::Near, 1.0);
            count(Hop::NearRelay, relays);
        }
        hops
    }

    pub fn is_far(&self) -> bool {
        self.0[Hop::Far as usize] > 0.0
    }

    /// By typical costs, to find the longest chain once for all sizes and protocols.
    pub fn typical_us(&self) -> f64 {
        self.cost(&[1.5, 8.0, 4.0, 0.5, 8.0, 1.0, 1.0, 0.0])
    }

    fn cost(&self, costs: &[f64; HOPS]) -> f64 {
        self.0.iter().zip(costs).map(|(&count, cost)| f64::from(count) * cost).sum()
    }
}

impl Add for Hops {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] + other.0[at]))
    }
}

impl Mul<f32> for Hops {
    type Output = Self;

    fn mul(self, times: f32) -> Self {
        Self(self.0.map(|count| count * times))
    }
}

/// All about a call that its pace depends on, but for the constants.
#[derive(Clone)]
pub(crate) struct Call {
    pub gpu: Gpu,
    pub network: Network,
    pub bytes: f64,
    pub segments: u32,
    protocol: Protocol,
    channels: f64,
    /// The bytes of a chunk, and what one channel moves in a step.
    chunk_bytes: f64,
    message_bytes: f64,
    /// The rails of a host, and the bytes a microsecond of each.
    rails: f64,
    port_rate: f64,
    /// The same of all its rails together.
    host_rate: f64,
    reach: f64,
    ranks_per_host: f64,
    /// The turns that a ring's link makes in a row.
    ring_turns: f64,
    /// As in the decision.
    engine: Option<Engine>,
    is_messages: bool,
    uses_nvswitch: bool,
    /// Whether data goes up and down a chain in each host.
    has_chains: bool,
    /// Whether streams from several hosts meet in a tree, or in an alltoall.
    is_tree: bool,
    is_alltoall: bool,
}

impl Call {
    /// The schedules have `chunks` chunks. Only where they have stages do segments matter.
    pub fn new(request: &Request, decision: &Decision, chunks: u32, has_stages: bool) -> Self {
        let Request { cluster, host_map, operation, bytes, .. } = *request;
        let segments = bytes.div_ceil(chunks.into()).div_ceil(decision.segment_bytes).clamp(1, MOST_SEGMENTS);
        let is_nccl = matches!(decision.pattern, Pattern::Nccl(_));
        let channels = f64::from(decision.channels);
        Self {
            gpu: cluster.gpu,
            network: cluster.network,
            bytes: bytes as f64,
            segments: if has_stages { segments as u32 } else { 1 },
            protocol: decision.protocol,
            channels,
            chunk_bytes: bytes as f64 / f64::from(chunks),
            message_bytes: if is_nccl { bytes } else { (bytes / u64::from(chunks)).min(decision.segment_bytes) } as f64
                / channels,
            rails: host_map.rails.into(),
            port_rate: cluster.port_rate.max(1e-9),
            host_rate: cluster.port_rate.max(1e-9) * f64::from(cluster.rails),
            ranks_per_host: host_map.ranks_per_host.into(),
            reach: cluster.reach(host_map.ranks_per_host),
            ring_turns: f64::from(host_map.ranks() - 1) * if operation == Operation::Allreduce { 2.0 } else { 1.0 },
            engine: decision.engine,
            is_messages: decision.pattern == Pattern::Messages,
            uses_nvswitch: matches!(decision.pattern, Pattern::Nccl(Method::Nvls | Method::NvlsTree)),
            has_chains: matches!(decision.pattern, Pattern::Nccl(Method::Tree | Method::CollnetChain)),
            is_tree: matches!(decision.pattern, Pattern::Nccl(Method::Tree | Method::NvlsTree)) && host_map.hosts() > 2,
            is_alltoall: operation == Operation::Alltoall,
        }
    }
}

pub(crate) struct Pace {
    pub launch_us: f64,
    hop_us: [f64; HOPS],
    /// By medium, how many times longer bytes take than a link's rate says.
    pub slowness: [f64; MEDIA],
    /// The least time that a turn of a link between hosts adds to its hop in the chain.
    pub gap_us: f64,
    /// The slowness of NVLink and of the fabric once pipelines are full. Tutti sends only Simple between hosts.
    steady_slowness: [f64; 2],
}

impl Pace {
    /// `chain` is the call's longest chain of hops.
    pub fn new(constants: &Constants, call: &Call, chain: &Hops) -> Self {
        let fitted = Self::fitted(constants, call, chain);
        match call.engine {
            Some(engine) => fitted.through_host_memory(call, chain, engine),
            None => fitted,
        }
    }

    /// Tutti's GPU engine has not been measured, so its latency and the rates of its thread blocks and its proxy thread
    /// are its own cost model's. The rates of NVLink and of the fabric stay the fitted ones.
    fn through_host_memory(self, call: &Call, chain: &Hops, engine: Engine) -> Self {
        let latency_us = engine.latency_us;
        // Over an RDMA fabric the proxy only copies each byte into a packet or out of one.
        let proxy_gbyte = match call.network {
            Network::Tcp => Model::proxy_rate(),
            _ => COPY_GBYTE,
        };
        let block_rate = engine.block_gbyte * GBYTE;
        let mut hop_us = [0.0; HOPS];
        hop_us[Hop::Near as usize] = 1.0;
        hop_us[Hop::Far as usize] = FAR_OVER_NEAR;
        let launch_us = self.launch_us.min(latency_us / 2.0);
        let scale = (latency_us - launch_us) / chain.cost(&hop_us).max(1.0);
        hop_us = hop_us.map(|share| share * scale);
        // A rank that forwards holds a slice of each block, and those share the proxy and the rails.
        let held_bytes = call.message_bytes * call.channels;
        hop_us[Hop::NearRelay as usize] = held_bytes / (engine.blocks * block_rate);
        hop_us[Hop::FarRelay as usize] = held_bytes / call.host_rate.min(proxy_gbyte * GBYTE);
        hop_us[Hop::Input as usize] = held_bytes / (proxy_gbyte * GBYTE);
        hop_us[Hop::Delay as usize] = 1.0;
        let [nvlink, fabric] = self.steady_slowness;
        let slowness = [nvlink, fabric, 1.0 / (engine.blocks * block_rate), 1.0 / (proxy_gbyte * GBYTE)];
        Self { launch_us, hop_us, slowness, gap_us: 0.0, ..self }
    }

    fn fitted(constants: &Constants, call: &Call, chain: &Hops) -> Self {
        let (gpu, fabric) = constants.of(call.gpu, call.network);
        let all = &constants.protocols;
        let pick = |by_protocol: [f64; 3]| by_protocol[call.protocol as usize];
        let when = |holds: bool, factor: f64| if holds { factor } else { 1.0 };
        let kib_bytes = 1024.0 * when(call.is_alltoall, all.alltoall_ramp);
        let ramp = |kib: f64, bytes: f64| 1.0 + (kib * kib_bytes / bytes.max(1.0)).sqrt();

        let (peak, ramp_kib) = if call.uses_nvswitch {
            (gpu.switch_efficiency, gpu.switch_ramp_kib * call.ranks_per_host / 8.0)
        } else {
            (gpu.efficiency, gpu.ramp_kib)
        };
        let steady_nvlink = peak * pick([all.ll_efficiency, 0.9375, 1.0]) * call.reach;
        let nvlink = steady_nvlink / ramp(ramp_kib, call.bytes);
        let steady = fabric.efficiency * pick([fabric.ll_efficiency, fabric.ll128_efficiency, 1.0]);
        let meeting = when(call.is_tree, fabric.tree_efficiency) * when(call.is_alltoall, all.alltoall_efficiency);
        let network = steady * meeting / ramp(fabric.ramp_kib, call.bytes / call.rails);
        let block_rate = gpu.block_gbyte * GBYTE * pick([all.ll_block, all.ll128_block, 1.0]);
        let blocks = if call.is_messages { f64::INFINITY } else { call.channels * block_rate };

        // A forwarding rank holds a slice before it passes it on. The best slice grows with the square root of the
        // message.
        let slice = (call.message_bytes * all.slice_kib * 1024.0).sqrt().min(call.message_bytes).min(pick(SLOT_BYTES));
        let far_us = fabric.hop_us * pick([1.0, all.ll128_network_hop, all.ll128_network_hop]);
        let handover_us = pick([far_us * all.relay_hop, far_us * all.relay_hop, fabric.fence_us]);
        let far_rate = call.port_rate * steady * (call.rails / call.channels).min(1.0);
        // Over NVLink, each warp passes its lines on as they arrive, so only Simple holds a slice. Half a block's threads
        // work on the way up a chain, and half on the way down.
        let near_relay_us = pick([0.0, 0.0, all.near_relay]) * slice / (block_rate * when(call.has_chains, 0.5));
        let launch_us = gpu.launch_us * pick([1.0, all.ll128_launch, all.simple_launch]);
        let hop_us = [
            pick([gpu.hop_us, gpu.hop_us * all.ll128_hop * when(call.has_chains, CHAIN_LL128_HOP), gpu.fence_us]),
            far_us + fabric.long_us * (call.chunk_bytes / EAGER_BYTES).min(1.0),
            gpu.switch_us / 2.0,
            near_relay_us,
            handover_us + slice / far_rate,
            fabric.hop_us * all.post_hop,
            1.0,
            0.0,
        ];

        // A ring goes at the pace of its chain of hops, or at that of the credits on its links between hosts. The chain
        // is counted in full, so the gap is what the credits add to it. LL128 needs none until its slots are full.
        let hops = chain.0[Hop::Near as usize] + chain.0[Hop::Far as usize];
        let turn_us = chain.cost(&hop_us) / f64::from(hops.max(1.0));
        let waiting = (1.0 - SLOTS / call.ring_turns).max(0.0);
        let filled = (call.chunk_bytes / call.channels / FULL_GAP_BYTES).min(1.0);
        let credit_us = fabric.gap_us * pick([0.0, all.ll128_gap * gpu.ll128_gap * filled, 1.0]);
        let gap_us = (credit_us - turn_us).max(0.0) * pick([0.0, waiting, 1.0]);
        Self {
            launch_us: if call.is_messages { gpu.launch_us * all.matching_launch } else { launch_us },
            hop_us,
            slowness: [1.0 / nvlink, 1.0 / network, 1.0 / blocks, 0.0],
            gap_us,
            steady_slowness: [1.0 / steady_nvlink, 1.0 / fabric.efficiency],
        }
    }

    pub fn latency_us(&self, hops: &Hops) -> f64 {
        hops.cost(&self.hop_us)
    }
}
