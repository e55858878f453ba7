//! The configuration that all ranks derive from where their GPUs are: how kernels wait, and the sizes of channels and
//! slots.

use std::collections::HashMap;

use crate::{Layout, Rank};

/// The threads of a block, which is one channel.
pub const THREADS: u32 = 512;
/// The most slices that a link holds.
pub const SLOTS: usize = 4;
/// The size of the signals that one end of a link writes for the other, on one channel.
pub const SIGNAL_BYTES: usize = 128;
/// Ranks that reach each other's memory have this many links each way: two for collectives, and one for messages.
pub const DIRECT_LANES: usize = 3;
/// Slots are multiples of this, so that lines start on 128-byte boundaries.
const SLOT_GRAIN: usize = 1 << 10;
/// A long call's slice. A block takes some microseconds over it, which is long beside a fence.
pub(super) const SLICE_BYTES: usize = 256 << 10;
/// The slice of threads that share a GPU: what all their blocks have under way then stays in the L2 cache.
const CACHED_SLICE_BYTES: usize = 64 << 10;
/// The blocks that NVLink needs: NCCL launches two for each link, and an H100 has 18.
const NVLINK_CHANNELS: usize = 32;
/// The blocks that PCIe needs.
const PCIE_CHANNELS: usize = 8;
/// The pinned memory of a rank that sends to, and receives from, all others through host memory.
const ALL_PEERS_BYTES: usize = 512 << 20;

/// What the user allows a communicator.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The most bytes of its GPU that a rank takes.
    pub memory: usize,
    /// The most thread blocks.
    pub channels: Option<u32>,
    /// Forces kernels to be [gated](GpuConfig::is_gated), or not to be. With `None` the ranks' locations decide.
    pub gates: Option<bool>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory: 768 << 20, channels: None, gates: None }
    }
}

impl Limits {
    /// Whether kernels must not spin, because processes take turns on a GPU.
    pub fn is_gated(&self, locations: &[GpuLocation]) -> bool {
        let mut owners = HashMap::new();
        let is_shared =
            |location: &GpuLocation| *owners.entry(location.gpu).or_insert(location.process) != location.process;
        self.gates.unwrap_or_else(|| locations.iter().any(is_shared))
    }
}

/// The slots of one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots {
    /// The most blocks that use it.
    pub channels: usize,
    /// The plain slices that it holds for each of them: two or four.
    pub depth: usize,
    /// The room for one block's slice.
    pub bytes: usize,
    /// The room for one block's slice in LL lines. LL128 has twice as much, and each has [`SLOTS`] slots.
    pub line_bytes: usize,
}

impl Slots {
    /// The bytes for each channel.
    pub fn channel_bytes(self) -> usize {
        self.depth * self.bytes + SLOTS * 3 * self.line_bytes
    }
}

/// Links through host memory come in two sizes, so that a rank's pinned memory stays small however many peers it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Width {
    /// For sends and receives, short collectives, and those in which a rank has many peers.
    Narrow,
    /// For the other collectives.
    Wide,
}

/// Where a rank is.
#[derive(Clone, Copy)]
pub struct GpuLocation {
    /// The same for the ranks of a host.
    pub host: u32,
    /// The same for the threads of a process, and unique in the job.
    pub process: u64,
    /// The GPU's UUID.
    pub gpu: [u8; 16],
    /// The number of that GPU's multiprocessors.
    pub multiprocessors: u32,
}

/// What the ranks found when they tried to reach each other's memory.
#[derive(Clone, Copy)]
pub struct PeerAccess {
    /// Every two ranks of a host reach each other.
    pub is_full: bool,
    /// At least one pair of ranks reach each other's memory.
    pub has_direct: bool,
    /// 128-byte stores are atomic between all such pairs, as LL128 requires.
    pub has_long_stores: bool,
}

/// How a communicator's kernels work together.
pub struct GpuConfig {
    /// Its levels are hosts and GPUs.
    pub layout: Layout,
    /// Which ranks reach each other's memory.
    pub peer_access: PeerAccess,
    /// A blocked kernel exits instead of spinning. Its stream waits until the proxy lets the next launch resume the
    /// work.
    pub is_gated: bool,
    /// Some data crosses through host memory.
    pub uses_proxy: bool,
    /// Some ranks are threads on one GPU, whose kernels may read each other's buffers.
    pub lends: bool,
    /// Some ranks are threads of one process.
    pub has_threads: bool,
    /// Successive collectives start at successive channels.
    pub rotates: bool,
    /// The outermost level that has several parts: 0 for hosts, 1 for the GPUs of a host, or else 2.
    pub outermost_level: usize,
    /// The most ranks on a host.
    pub ranks_per_host: u32,
    /// The most ranks on a GPU.
    pub ranks_per_gpu: u32,
    /// The most thread blocks of a call.
    pub channels: usize,
    /// The slots between ranks that reach each other's memory.
    pub direct: Slots,
    /// The slots in host memory, by [`Width`].
    proxied: [Slots; 2],
    /// The bytes of scratch memory for each channel.
    pub scratch_bytes: usize,
}

/// Numbers the distinct keys. Also returns how often the commonest occurs.
fn labels<K: std::hash::Hash + Eq>(keys: impl Iterator<Item = K>) -> (Vec<Rank>, u32) {
    let mut seen = HashMap::new();
    let label = |(key, rank)| {
        let (first, count) = seen.entry(key).or_insert((rank, 0));
        *count += 1;
        *first
    };
    let labels = keys.zip(0..).map(label).collect();
    (labels, seen.values().map(|&(_, count)| count).max().unwrap_or(1))
}

impl GpuConfig {
    /// The most that `channels` can be.
    pub const MAX_CHANNELS: usize = 256;
    /// The most links in one move under LL or LL128.
    const MAX_LINED: u32 = 32;

    /// The error says which limit is too tight. The [pool](Self::pool_bytes) depends only on `has_direct` among the
    /// fields of `peer_access`.
    pub fn new(locations: &[GpuLocation], peer_access: PeerAccess, limits: Limits) -> Result<Self, String> {
        let (hosts, on_a_host) = labels(locations.iter().map(|location| location.host));
        let (gpus, on_a_gpu) = labels(locations.iter().map(|location| location.gpu));
        let (_, threads) = labels(locations.iter().map(|location| (location.host, location.gpu, location.process)));
        let (places, _) = labels(locations.iter().map(|location| (location.host, location.gpu)));
        let host_count = hosts.iter().zip(0..).filter(|&(&first, rank)| first == rank).count();
        let spans_hosts = host_count > 1;
        let is_gated = limits.is_gated(locations);
        let uses_proxy = spans_hosts || !peer_access.is_full;

        // Blocks that spin must all be running, and a multiprocessor holds one.
        let least = locations.iter().map(|location| location.multiprocessors).min().unwrap_or(1);
        let room = if is_gated { least } else { least / on_a_gpu } as usize;
        if room == 0 {
            return Err(format!("{on_a_gpu} ranks share a GPU with {least} multiprocessors; set TUTTI_GPU_WAIT=gate"));
        }
        let usual = match () {
            () if is_gated => room,
            () if uses_proxy && !peer_access.has_direct => PCIE_CHANNELS,
            () if on_a_gpu == 1 || spans_hosts => NVLINK_CHANNELS,
            () => room,
        };
        let wanted = limits.channels.map_or(usual, |most| most as usize).min(room).min(Self::MAX_CHANNELS);

        let local_peers = if peer_access.has_direct { on_a_host as usize - 1 } else { 0 };
        let direct = direct_slots(limits.memory / 3 * 2, local_peers, wanted, is_gated, on_a_gpu > 1)
            .ok_or_else(|| format!("TUTTI_GPU_MEMORY is too small for {on_a_host} ranks on a host; raise it"))?;
        let channels = direct.channels;
        // A hierarchy keeps a wide slice for each host, of each of two segments.
        let scratch = 4 * SLICE_BYTES * host_count.max(2) * channels.min(NVLINK_CHANNELS);
        Ok(Self {
            layout: Layout::new(&[&hosts, &gpus]).expect("two levels with a label for each rank are a layout"),
            peer_access,
            is_gated,
            uses_proxy,
            lends: threads > 1 && peer_access.has_direct && !is_gated,
            has_threads: labels(locations.iter().map(|location| location.process)).1 > 1,
            rotates: !uses_proxy && !is_gated,
            outermost_level: [spans_hosts, places != hosts].iter().position(|&has_parts| has_parts).unwrap_or(2),
            ranks_per_host: on_a_host,
            ranks_per_gpu: on_a_gpu,
            channels,
            direct,
            proxied: proxied_slots(locations.len(), channels, is_gated, limits.memory / 1024),
            scratch_bytes: (scratch.min(limits.memory / 3) / channels).min(1 << 30) / 128 * 128,
        })
    }

    /// The slots of a link through host memory.
    pub fn proxied(&self, width: Width) -> Slots {
        self.proxied[width as usize]
    }

    /// Whether LL, and LL128, can be used.
    pub fn has_lines(&self) -> [bool; 2] {
        let has_lines =
            self.peer_access.has_direct && !self.is_gated && 2 * (self.ranks_per_host - 1) <= Self::MAX_LINED;
        [has_lines, has_lines && self.peer_access.has_long_stores]
    }

    /// The bytes that a rank with `local_peers` other ranks on its host needs for its direct links: the signals of
    /// those that it sends on, and the signals and slots of those that it receives on.
    pub fn pool_bytes(&self, local_peers: usize) -> usize {
        local_peers * DIRECT_LANES * self.channels * (self.direct.channel_bytes() + 2 * SIGNAL_BYTES)
    }

    /// How many sets of signals a link with these slots has. Gated blocks share one.
    pub fn signal_sets(&self, slots: Slots) -> usize {
        if self.is_gated { 1 } else { slots.channels }
    }
}

/// The largest slots that `pool` bytes allow, for at most `channels` blocks.
fn direct_slots(pool: usize, local_peers: usize, channels: usize, is_gated: bool, shares_gpu: bool) -> Option<Slots> {
    let for_a_link = pool.checked_div(local_peers * DIRECT_LANES).unwrap_or(usize::MAX);
    // A block with several peers turns to another while a link drains. A gated kernel gets all the work it can.
    let depth = if local_peers <= 1 || is_gated { SLOTS } else { 2 };
    let slots = |channels, bytes: usize| {
        let line_bytes = if is_gated { 0 } else { (bytes / 8).min(8 << 10) };
        Slots { channels, depth, bytes, line_bytes }
    };
    let cost = |bytes| slots(1, bytes).channel_bytes() + 2 * SIGNAL_BYTES;
    let channels = channels.min(for_a_link / cost(SLOT_GRAIN));
    let largest = match () {
        () if is_gated => (16_usize << 20).checked_div(channels)?,
        () if shares_gpu => CACHED_SLICE_BYTES,
        () => SLICE_BYTES,
    };
    let for_a_channel = for_a_link.checked_div(channels)?;
    let sizes = (1..=largest / SLOT_GRAIN).rev().map(|grains| grains * SLOT_GRAIN);
    sizes.into_iter().find(|&bytes| cost(bytes) <= for_a_channel).map(|bytes| slots(channels, bytes))
}

/// The narrow and the wide slots, none of more than `largest` bytes.
fn proxied_slots(ranks: usize, channels: usize, is_gated: bool, largest: usize) -> [Slots; 2] {
    let slots = |channels: usize, depth: usize, link_bytes: usize, most: usize| {
        let bytes = (link_bytes / depth / channels).min(most).min(largest).max(SLOT_GRAIN) / SLOT_GRAIN * SLOT_GRAIN;
        Slots { channels, depth, bytes, line_bytes: 0 }
    };
    let narrow_bytes = (ALL_PEERS_BYTES / (2 * ranks)).clamp(256 << 10, 4 << 20);
    if is_gated {
        return [narrow_bytes, 4 << 20].map(|bytes| slots(channels, SLOTS, bytes, usize::MAX));
    }
    let narrow_channels = (narrow_bytes / (2 * SLICE_BYTES)).max(2).min(channels);
    // The wide ones have room for a full slice of 16-bit floats as running results.
    [slots(narrow_channels, 2, narrow_bytes, SLICE_BYTES), slots(channels, 2, 32 << 20, 2 * SLICE_BYTES)]
}

#[cfg(test)]
mod tests {
    use super::*;

    const DIRECT: PeerAccess = PeerAccess { is_full: true, has_direct: true, has_long_stores: true };

    #[test]
    fn links_and_scratch_fit_the_limit_and_spinning_blocks_fit_the_gpu() {
        for (ranks, gpus, processes) in
            [(2, 1, 1), (2, 1, 2), (8, 1, 1), (8, 1, 8), (8, 8, 8), (16, 8, 16), (72, 72, 72)]
        {
            for memory in [8, 256, 20_000] {
                let limits = Limits { memory: memory << 20, ..Limits::default() };
                let location = |rank: u8| GpuLocation {
                    host: 0,
                    process: (rank % processes).into(),
                    gpu: [rank % gpus; 16],
                    multiprocessors: 132,
                };
                let locations = Vec::from_iter((0..ranks).map(location));
                let config = GpuConfig::new(&locations, DIRECT, limits).unwrap();
                let local_peers = usize::from(ranks - 1);
                assert!(config.pool_bytes(local_peers) + config.channels * config.scratch_bytes <= limits.memory);
                assert!(config.direct.bytes >= SLOT_GRAIN);
                assert_eq!(config.is_gated, processes > gpus);
                assert!(config.is_gated || config.channels * usize::from(ranks / gpus) <= 132);
                let partly =
                    GpuConfig::new(&locations, PeerAccess { is_full: false, has_long_stores: false, ..DIRECT }, limits);
                assert_eq!(partly.unwrap().direct, config.direct);
            }
        }
    }

    #[test]
    fn an_alltoall_of_1024_ranks_pins_half_a_gibibyte() {
        let location = |rank: u32| GpuLocation {
            host: rank / 8,
            process: rank.into(),
            gpu: u128::from(rank).to_le_bytes(),
            multiprocessors: 132,
        };
        let config = GpuConfig::new(&Vec::from_iter((0..1024).map(location)), DIRECT, Limits::default()).unwrap();
        let narrow = config.proxied(Width::Narrow);
        assert_eq!(2 * 1024 * narrow.channels * narrow.channel_bytes(), 512 << 20);
    }
}
