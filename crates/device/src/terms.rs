//! What all ranks work out alike from where their GPUs are: how kernels wait, and the sizes of channels and slots.

use std::collections::HashMap;

use tutti_plan::{Layout, Rank};
use tutti_runtime::{Error, ErrorKind, Result, Settings};
use tutti_settings::GpuWait;

use crate::layout::{MAX_CHANNELS, MAX_LINED, SLOTS, Signals};

/// Ranks that reach each other's memory have this many links each way: two for collectives, and one for messages.
pub const DIRECT_LANES: usize = 3;
/// Slots are multiples of this, so that lines start on 128-byte boundaries.
const SLOT_GRAIN: usize = 1 << 10;

/// Where a rank is.
#[derive(Clone, Copy)]
pub struct Site {
    pub host: u32,
    pub process: u64,
    pub gpu: [u8; 16],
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

pub struct Terms {
    pub layout: Layout,
    pub survey: Survey,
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
    pub channels: usize,
    /// For each channel.
    pub slot_bytes: usize,
    pub scratch_bytes: usize,
}

/// The bytes of the pool that holds a rank's direct links, and of its scratch memory.
pub fn budget(settings: &Settings) -> (usize, usize) {
    let eighth = (settings.gpu_memory as usize) << 17;
    (7 * eighth, eighth)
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

/// Whether kernels must not spin, because processes take turns on a GPU.
pub fn is_gated(sites: &[Site], settings: &Settings) -> bool {
    let mut owners = HashMap::new();
    match settings.gpu_wait {
        GpuWait::Auto => sites.iter().any(|site| *owners.entry(site.gpu).or_insert(site.process) != site.process),
        GpuWait::Spin => false,
        GpuWait::Gate => true,
    }
}

impl Terms {
    pub fn new(sites: &[Site], survey: Survey, settings: &Settings) -> Result<Self> {
        let (hosts, on_a_host) = labels(sites.iter().map(|site| site.host));
        let (gpus, on_a_gpu) = labels(sites.iter().map(|site| site.gpu));
        let (_, threads) = labels(sites.iter().map(|site| (site.host, site.gpu, site.process)));
        let (places, together) = labels(sites.iter().map(|site| (site.host, site.gpu)));
        let joins = [hosts.iter().any(|&host| host != 0), places != hosts, together > 1];
        let (is_gated, has_carried) = (is_gated(sites, settings), joins[0] || !survey.is_whole);

        // Blocks that spin must all be running, and a multiprocessor holds one.
        let least = sites.iter().map(|site| site.multiprocessors).min().unwrap_or(1);
        let room = if is_gated { least } else { least / on_a_gpu };
        if room == 0 {
            let message = format!("{on_a_gpu} ranks share a GPU with {least} multiprocessors; set TUTTI_GPU_WAIT=gate");
            return Err(Error::new(ErrorKind::Setting, message));
        }
        let usual = match () {
            () if is_gated => room,
            () if has_carried => 8,
            () if on_a_gpu == 1 => 32,
            () => room,
        };
        let wanted = (settings.gpu_channels.unwrap_or(usual).min(room) as usize).min(MAX_CHANNELS);

        let (pool, scratch) = budget(settings);
        let links = if survey.has_direct { (on_a_host as usize - 1) * DIRECT_LANES } else { 0 };
        let for_a_link = pool.checked_div(links).unwrap_or(usize::MAX);
        let per_grain = channel_bytes(SLOT_GRAIN, is_gated);
        let signals = 2 * size_of::<Signals>();
        let channels = wanted.min(for_a_link / (per_grain + signals));
        if channels == 0 {
            let message = format!("TUTTI_GPU_MEMORY is too small for {on_a_host} ranks on a host; raise it");
            return Err(Error::new(ErrorKind::Setting, message));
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
        let has_lines = self.survey.has_direct && !self.is_gated && 2 * (self.crowds[0] - 1) <= MAX_LINED;
        [has_lines, has_lines && self.survey.has_long_stores]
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
            for memory in ["8", "256", "20000"] {
                let mut settings = Settings::default();
                settings.set("gpu_memory", memory).unwrap();
                let site = |rank: u8| Site {
                    host: 0,
                    process: (rank % processes).into(),
                    gpu: [rank % gpus; 16],
                    multiprocessors: 132,
                };
                let survey = Survey { is_whole: true, has_direct: true, has_long_stores: true };
                let terms = Terms::new(&(0..ranks).map(site).collect::<Vec<_>>(), survey, &settings).unwrap();
                let channels = usize::from(ranks - 1) * DIRECT_LANES * terms.channels;
                assert!(channels * (terms.channel_bytes() + 2 * size_of::<Signals>()) <= budget(&settings).0);
                assert!(terms.slot_bytes >= SLOT_GRAIN);
                assert_eq!(terms.is_gated, processes > gpus);
                assert!(terms.is_gated || terms.channels * usize::from(ranks / gpus) <= 132);
            }
        }
    }
}
