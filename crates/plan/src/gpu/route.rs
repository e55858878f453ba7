//! Which kinds of link a call's data crosses, and so how it is spread over blocks and slices. All ranks work out the
//! same.

use super::{GpuConfig, Protocol, Width};
use crate::{Algorithm, Collective, Strategy};

/// A rank that has more peers than this through host memory uses narrow links.
pub(super) const FEW_PEERS: u32 = 8;
/// The fewest bytes of a chunk that are worth another block.
const WORTH_A_BLOCK: usize = 8 << 10;

/// Where a reduction holds its elements wider than the caller does.
#[derive(Clone, Copy)]
pub struct Widening {
    /// How many times as wide.
    pub factor: usize,
    /// Besides running results: inputs that are sent on, since only their own rank can scale them.
    pub of_inputs: bool,
    /// And the results of a hierarchy's levels, which may be neither scaled nor divided.
    pub of_levels: bool,
}

/// What limits a call's slices. Each number is how many times as wide as the caller's the elements may be there.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// On links in GPU memory; zero if it uses none.
    pub direct: usize,
    /// On links through host memory; likewise.
    pub proxied: usize,
    /// In scratch memory.
    pub scratch: usize,
    /// Over all calls like it, a rank may come to have many links through host memory.
    has_many_peers: bool,
}

/// How a call uses the blocks.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    /// How many take part.
    pub channels: usize,
    /// The most bytes of the caller's buffer in one block's slice.
    pub slice_bytes: usize,
    /// The links through host memory that it takes.
    pub width: Width,
}

impl Route {
    /// A send or receive between two ranks that reach each other's memory, or do not.
    pub fn of_message(is_direct: bool) -> Self {
        Self { direct: is_direct.into(), proxied: (!is_direct).into(), scratch: 1, has_many_peers: true }
    }

    /// A collective that runs by `strategy`.
    pub fn of_collective(config: &GpuConfig, strategy: &Strategy, collective: Collective, widening: Widening) -> Self {
        let mut route = Self { direct: 0, proxied: 0, scratch: 1, has_many_peers: false };
        let mut add = |algorithm: &Algorithm, ranks, is_wide, [is_direct, is_proxied]: [bool; 2]| {
            let factor = if is_wide { widening.factor } else { 1 };
            route.direct = route.direct.max(factor * usize::from(is_direct));
            route.proxied = route.proxied.max(factor * usize::from(is_proxied));
            route.scratch = route.scratch.max(factor);
            // Each root of a tree gives a rank other peers.
            let may_meet_all =
                algorithm.traits().meets_all || (collective.has_root() && !algorithm.traits().is_neighbourly);
            route.has_many_peers |= is_proxied && may_meet_all && ranks > FEW_PEERS;
        };
        // A star folds all inputs in one step, and so neither sends nor keeps a running result.
        let widens = |algorithm: &Algorithm| !algorithm.traits().is_star || widening.of_inputs;
        let has_direct = config.peer_access.has_direct;
        match strategy {
            Strategy::Flat(it) => add(it, config.layout.ranks(), widens(it), [has_direct, config.uses_proxy]),
            Strategy::Layered(hierarchy) => {
                let is_scan = matches!(collective, Collective::Scan | Collective::ExclusiveScan);
                for (index, (stage, algorithm)) in hierarchy.stages().iter().enumerate() {
                    let sends_only_inputs = index == 0 && stage.collective == Collective::ReduceScatter;
                    let is_wide = widens(algorithm) || (widening.of_levels && !sends_only_inputs);
                    let links =
                        if stage.level == 0 { [false, true] } else { [has_direct, !config.peer_access.is_full] };
                    add(algorithm, stage.ranks, is_scan || (stage.collective.reduces() && is_wide), links);
                }
            }
        }
        route
    }

    /// For chunks of `bytes` each.
    pub fn spread(self, config: &GpuConfig, protocol: Protocol, bytes: usize) -> Spread {
        let (room, worthwhile) = match protocol {
            Protocol::Ll => (config.direct.line_bytes / 2, 4 << 10),
            Protocol::Ll128 => (config.direct.line_bytes * 2 / 128 * 120, 7680),
            Protocol::Simple => (config.direct.bytes, WORTH_A_BLOCK),
        };
        let mut slice_bytes = if self.proxied > 0 {
            room.checked_div(self.direct).unwrap_or(usize::MAX)
        } else {
            room / self.direct.max(1)
        };
        let mut channels = config.channels;
        let narrow = config.proxied(Width::Narrow);
        let is_short = bytes <= narrow.channels * narrow.bytes.min(WORTH_A_BLOCK);
        let width = if self.proxied == 0 || self.has_many_peers || is_short { Width::Narrow } else { Width::Wide };
        if let Some(most) = config.proxied(width).bytes.checked_div(self.proxied) {
            slice_bytes = slice_bytes.min(most);
            channels = config.proxied(width).channels;
        }
        Spread { channels: bytes.div_ceil(worthwhile.min(slice_bytes)).clamp(1, channels), slice_bytes, width }
    }
}
