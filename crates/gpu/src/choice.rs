//! Puts the settings to the cost model.

use tutti_plan::Collective;
use tutti_plan::gpu::{Chooser, Limits, Protocol, Terms};
use tutti_runtime::Settings;
use tutti_settings::GpuWait;

pub fn limits(settings: &Settings, channels: Option<u32>) -> Limits {
    let gates = (settings.gpu_wait != GpuWait::Auto).then_some(settings.gpu_wait == GpuWait::Gate);
    Limits { memory: (settings.gpu_memory as usize) << 20, channels, gates }
}

/// Sends and receives choose as an alltoall does.
pub fn chooser<'a>(terms: &'a Terms, settings: &Settings, collective: Collective) -> Chooser<'a> {
    Chooser {
        terms,
        algorithm: settings.gpu_algorithm.forced(collective),
        protocols: Protocol::ALL.map(|protocol| settings.gpu_protocol.allows(collective, protocol)),
        hierarchy: settings.hierarchy,
        is_ordered: false,
        rails: settings.interfaces.len() as u32,
    }
}
