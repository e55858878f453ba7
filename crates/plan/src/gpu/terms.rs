//! What all ranks work out alike from where their GPUs are: how kernels wait, and the sizes of channels and slots.

use std::collections::HashMap;

use super::Protocol;
use crate::{Layout, Rank};

/// The threads of a block, which is one channel.
pub const THREADS: u32 = 512;
/// The slices that a link holds.
pub const SLOTS: usize = 4;
/// What one end of a link says to the other, on one channel.
pub const SIGNAL_BYTES: usize = 128;
/// Ranks that reach each other's memory have this many links each way: two for collectives, and one for messages.
pub const DIRECT_LANES: usize = 3;
/// Slots are multiples of this, so that lines start on 128-byte boundaries.
const SLOT_GRAIN: usize = 1 << 10;
/// A spinning block's share when nothing else limits it: what all blocks have under way then stays in the L2 cache.
const SHARE_BYTES: usize = 64 << 10;

/// What the user allows a communicator.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The bytes of its GPU that a rank takes.
    pub memory: usize,
    /// The most thread blocks.
    pub channels: Option<u32>,
    /// Whether kernels wait at gates, unless the ranks' sites are to decide.
    pub gates: Option<bool>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory: 256 << 20, channels: None, gates: None }
    }
}

impl Limits {
    /// The bytes of the pool that holds a rank's direct links, and of its scratch memory.
    pub fn budget(&self) -> (usize, usize) {
        (self.memory / 8 * 7, self.memory / 8)
    }

    /// Whether kernels must not spin, because processes take turns on a GPU.
    pub fn is_gated(&self, sites: &[Site]) -> bool {
        let mut owners = HashMap::new();
        let is_shared = |site: &Site| *owners.entry(site.gpu).or_insert(site.process) != site.process;
        self.gates.unwrap_or_else(|| sites.iter().any(is_shared))
    }
}

/// Where a rank is.
#[derive(Clone, Copy)]
pub struct Site {
    /// The same for the ranks of a host.
    pub host: u32,
    /// The same for the threads of a process, and unique in the job.
    pub process: u64,
    /// The GPU's UUID.
    pub gpu: [u8; 16],
    /// Of that GPU.
    pub multiprocessors: u32,
}

/// What the ranks found when they tried to reach each other's memory.
#[derive(Clone, Copy)]
pub struct Survey {
    /// Every two ranks of a host reach each other.
    pub is_whole: bool,
    /// Some two do.
    pub has_direct: bool,
    /// Between all that do, 128-byte stores are seen whole.
    pub has_long_stores: bool,
}

/// How a communicator's kernels work together.
pub struct Terms {
    /// Its levels are hosts and GPUs.
    pub layout: Layout,
    /// Which ranks reach each other's memory.
    pub survey: Survey,
    /// Kernels return when they cannot go on, and their streams wait.
    pub is_gated: bool,
    /// Some data crosses through host memory.
    pub has_carried: bool,
    /// Some ranks are threads on one GPU, whose kernels may read each other's buffers.
    pub lends: bool,
    /// Some ranks are threads of one process.
    pub has_threads: bool,
    /// For each level of the layout, whether it joins anything.
    pub joins: [bool; 3],
    /// The most ranks on a host, and on a GPU.
    pub crowds: [u32; 2],
    /// The most thread blocks of a call.
    pub channels: usize,
    /// For each channel.
    pub slot_bytes: usize,
    /// For each channel.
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

impl Terms {
    /// The most that `channels` can be.
    pub const MAX_CHANNELS: usize = 256;
    /// The most links in one move whose data is in lines.
    const MAX_LINED: u32 = 32;

    /// The error says which limit is too tight.
    pub fn new(sites: &[Site], survey: Survey, limits: Limits) -> Result<Self, String> {
        let (hosts, on_a_host) = labels(sites.iter().map(|site| site.host));
        let (gpus, on_a_gpu) = labels(sites.iter().map(|site| site.gpu));
        let (_, threads) = labels(sites.iter().map(|site| (site.host, site.gpu, site.process)));
        let (places, together) = labels(sites.iter().map(|site| (site.host, site.gpu)));
        let joins = [hosts.iter().any(|&host| host != 0), places != hosts, together > 1];
        let (is_gated, has_carried) = (limits.is_gated(sites), joins[0] || !survey.is_whole);

        // Blocks that spin must all be running, and a multiprocessor holds one.
        let least = sites.iter().map(|site| site.multiprocessors).min().unwrap_or(1);
        let room = if is_gated { least } else { least / on_a_gpu };
        if room == 0 {
            return Err(format!("{on_a_gpu} ranks share a GPU with {least} multiprocessors; set TUTTI_GPU_WAIT=gate"));
        }
        let usual = match () {
            () if is_gated => room,
            () if has_carried => 8,
            () if on_a_gpu == 1 => 32,
            () => room,
        };
        let wanted = (limits.channels.unwrap_or(usual).min(room) as usize).min(Self::MAX_CHANNELS);

        let (pool, scratch) = limits.budget();
        let links = if survey.has_direct { (on_a_host as usize - 1) * DIRECT_LANES } else { 0 };
        let for_a_link = pool.checked_div(links).unwrap_or(usize::MAX);
        let per_grain = channel_bytes(SLOT_GRAIN, is_gated);
        let signals = 2 * SIGNAL_BYTES;
        let channels = wanted.min(for_a_link / (per_grain + signals));
        if channels == 0 {
            return Err(format!("TUTTI_GPU_MEMORY is too small for {on_a_host} ranks on a host; raise it"));
        }
        let largest = match (is_gated, has_carried) {
            (true, true) => (1 << 20) / channels,
            (true, false) => (16 << 20) / channels,
            (false, true) => 128 << 10,
            (false, false) => 256 << 10,
        };
        let slot_bytes = ((for_a_link / channels - signals) / per_grain).min(largest / SLOT_GRAIN) * SLOT_GRAIN;
        Ok(Self {
            layout: Layout::new(&[&hosts, &gpus]).expect("two levels with a label for each rank are a layout"),
            survey,
            is_gated,
            has_carried,
            lends: threads > 1 && survey.has_direct && !is_gated,
            has_threads: labels(sites.iter().map(|site| site.process)).1 > 1,
            joins,
            crowds: [on_a_host, on_a_gpu],
            channels,
            slot_bytes,
            scratch_bytes: (scratch / channels).min(1 << 30) / 128 * 128,
        })
    }

    /// Whether LL, and LL128, can be used.
    pub fn has_lines(&self) -> [bool; 2] {
        let has_lines = self.survey.has_direct && !self.is_gated && 2 * (self.crowds[0] - 1) <= Self::MAX_LINED;
        [has_lines, has_lines && self.survey.has_long_stores]
    }

    /// The most bytes that a block moves in one slice, and the blocks for chunks of `bytes`. `is_tiled` says that the
    /// user has set the size of tiles.
    pub fn spread(&self, protocol: Protocol, bytes: usize, is_tiled: bool) -> (usize, usize) {
        // The second is the fewest bytes that are worth another block.
        let (room, worthwhile) = match protocol {
            Protocol::Ll => (self.slot_bytes / 16, 4 << 10),
            Protocol::Ll128 => (self.slot_bytes / 4 / 128 * 120, 7680),
            Protocol::Simple if self.has_carried && !self.is_gated => (self.slot_bytes, 64 << 10),
            Protocol::Simple if self.is_gated || is_tiled => (self.slot_bytes, 16 << 10),
            Protocol::Simple => (self.slot_bytes.min(SHARE_BYTES), 16 << 10),
        };
        (room, bytes.div_ceil(worthwhile.min(room)).clamp(1, self.channels))
    }

    /// The bytes of a direct link, for each channel.
    pub fn channel_bytes(&self) -> usize {
        channel_bytes(self.slot_bytes, self.is_gated)
    }

    /// How many sets of signals a link has. Gated blocks share one.
    pub fn voices(&self) -> usize {
        if self.is_gated { 1 } else { self.channels }
    }
}

/// LL128's lines take a quarter of the room of a plain slot, and LL's an eighth.
fn channel_bytes(slot_bytes: usize, is_gated: bool) -> usize {
    SLOTS * (slot_bytes + if is_gated { 0 } else { slot_bytes / 8 * 3 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_fit_the_pool_and_spinning_blocks_fit_the_gpu() {
        for (ranks, gpus, processes) in
            [(2, 1, 1), (2, 1, 2), (8, 1, 1), (8, 1, 8), (8, 8, 8), (16, 8, 16), (72, 72, 72)]
        {
            for memory in [8, 256, 20_000] {
                let limits = Limits { memory: memory << 20, ..Limits::default() };
                let site = |rank: u8| Site {
                    host: 0,
                    process: (rank % processes).into(),
                    gpu: [rank % gpus; 16],
                    multiprocessors: 132,
                };
                let survey = Survey { is_whole: true, has_direct: true, has_long_stores: true };
                let terms = Terms::new(&(0..ranks).map(site).collect::<Vec<_>>(), survey, limits).unwrap();
                let channels = usize::from(ranks - 1) * DIRECT_LANES * terms.channels;
                assert!(channels * (terms.channel_bytes() + 2 * SIGNAL_BYTES) <= limits.budget().0);
                assert!(terms.slot_bytes >= SLOT_GRAIN);
                assert_eq!(terms.is_gated, processes > gpus);
                assert!(terms.is_gated || terms.channels * usize::from(ranks / gpus) <= 132);
            }
        }
    }
}
