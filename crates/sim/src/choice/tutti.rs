//! Asks the selector that Tutti's engines use.

use tutti_plan::gpu::{GpuConfig, GpuLocation, Limits, Model, PeerAccess, Protocol, Route, THREADS, Widening};
use tutti_plan::segments::{Dimensions, Segmentation, Sizes};
use tutti_plan::{ALGORITHMS, Algorithm, Choice, Coding, Placement, Preferences, Query, Task, WireFormat, select};

use super::{Decision, Engine, Request};
use crate::error::{ensure, error};
use crate::schedules::{HostMap, Method, Pattern};
use crate::text::quoted;
use crate::{Gpu, Result};

pub(super) fn decide(request: &Request) -> Result<Decision> {
    let Request { cluster, options, host_map, operation, bytes } = *request;
    let config = host_map
        .config
        .get_or_init(|| config(cluster.gpu, host_map, options.channels))
        .as_ref()
        .map_err(|cause| error!("{cause}"))?;
    let ranks = host_map.ranks();
    let nics = cluster.rails * cluster.ganged;
    let query = |collective| Query { collective, ranks, bytes, widening: options.widening() };
    let query = operation.collective().map(query);
    let algorithm = options.algorithm.as_deref().map(|name| forced(name, request)).transpose()?;
    if let Some(file) = &options.schedule {
        let collective = operation.collective().ok_or_else(|| error!("{file} is for a collective, not {operation}"))?;
        if let Some(why) = file.misfit(&Task { collective, ranks, rank: 0, root: 0 }) {
            return Err(error!("{file} {why}"));
        }
    }
    let algorithm = options.schedule.clone().or(algorithm);
    let preferences = Preferences { algorithm, ..Preferences::default() };

    let format = options.coding.format;
    let is_served = operation.collective().map_or(format == WireFormat::Plain, |collective| format.serves(collective));
    ensure!(is_served, "{operation} cannot take {format} compression");

    if cluster.gpu == Gpu::None {
        let (pattern, segment_bytes) = match query {
            Some(query) => on_hosts(&query, &preferences, options.coding, host_map, nics),
            None => (Pattern::Messages, bytes.max(1)),
        };
        return Ok(Decision {
            pattern,
            protocol: Protocol::Simple,
            channels: 1,
            threads: 1,
            segment_bytes,
            engine: None,
        });
    }
    let protocols = Protocol::ALL.map(|protocol| options.protocol.is_none_or(|wanted| wanted == protocol));
    let model = Model { config, protocols, rails: nics };
    let (pattern, protocol) = match query.map(|query| model.collective(&query, &preferences)) {
        Some(choice) => (Pattern::Tutti(choice.strategy), choice.protocol),
        None => (Pattern::Messages, model.message(bytes as usize, !config.uses_proxy).0),
    };
    if let Some(wanted) = options.protocol {
        ensure!(wanted == protocol, "Tutti cannot use {} among these ranks", wanted.name());
    }
    let chunks = pattern.schedule(operation, host_map, 0).chunks;
    let route = match (&pattern, query) {
        (Pattern::Tutti(strategy), Some(query)) => {
            let widening = Widening { factor: query.widening as usize, of_inputs: false, of_levels: false };
            Route::of_collective(config, strategy, query.collective, widening)
        }
        _ => Route::of_message(!config.uses_proxy),
    };
    let spread = route.spread(config, protocol, bytes.div_ceil(chunks.into()) as usize);
    let block_gbyte = Model::block_rate(protocol);
    let most_blocks = route.spread(config, protocol, usize::MAX).channels;
    let latency_ns = match (&pattern, query) {
        (Pattern::Tutti(strategy), Some(query)) => model.nanoseconds(strategy, protocol, &Query { bytes: 0, ..query }),
        _ => {
            let protocols = Protocol::ALL.map(|other| other == protocol);
            Model { protocols, ..model }.message(0, !config.uses_proxy).1
        }
    };
    Ok(Decision {
        engine: Some(Engine { latency_us: latency_ns / 1000.0, block_gbyte, blocks: most_blocks as f64 }),
        pattern,
        protocol,
        channels: spread.channels as u32,
        threads: THREADS,
        segment_bytes: (spread.slice_bytes * spread.channels) as u64,
    })
}

fn forced(name: &str, request: &Request) -> Result<Algorithm> {
    let operation = request.operation;
    let is_able = |algorithm: &&Algorithm| operation.collective().is_some_and(|it| algorithm.supports(it));
    Algorithm::named(name).filter(|algorithm| is_able(&algorithm)).ok_or_else(|| {
        let names: Vec<_> = ALGORITHMS.iter().filter(is_able).map(Algorithm::name).collect();
        let choices = if names.is_empty() { "none".into() } else { names.join(", ") };
        let hint = if name.parse::<Method>().is_ok() { ". For NCCL's, add --as nccl" } else { "" };
        error!("Tutti has no algorithm {} for {operation}; the choices are {choices}{hint}", quoted(name))
    })
}

/// A process and a GPU for each rank, with NVLink between those of a host.
fn config(gpu: Gpu, host_map: &HostMap, channels: Option<u32>) -> Result<GpuConfig, String> {
    let multiprocessors = gpu.datasheet().multiprocessors;
    let location = |rank| GpuLocation {
        host: host_map.host(rank),
        process: rank.into(),
        gpu: u128::from(rank).to_le_bytes(),
        multiprocessors,
    };
    let peer_access = PeerAccess { is_full: true, has_direct: host_map.ranks_per_host > 1, has_long_stores: true };
    GpuConfig::new(
        &(0..host_map.ranks()).map(location).collect::<Vec<_>>(),
        peer_access,
        Limits { channels, ..Limits::default() },
    )
}

/// The host engine's strategy, with a CPU for each rank, and the bytes of a chunk in one of its segments.
fn on_hosts(
    query: &Query,
    preferences: &Preferences,
    coding: Coding,
    host_map: &HostMap,
    rails: u32,
) -> (Pattern, u64) {
    let hosts: Vec<_> = (0..query.ranks).map(|rank| host_map.host(rank)).collect();
    let placement =
        Placement::new(&[&hosts], host_map.ranks_per_host, rails).expect("a label for each rank is a layout");
    let choice = match placement.choose_for_int8(query, coding) {
        Some(strategy) => Choice { strategy, segment: None },
        None => select(&placement, query, preferences, None).0,
    };
    let task = Task { collective: query.collective, ranks: query.ranks, rank: 0, root: 0 };
    let schedule = choice.strategy.schedule(&task, placement.layout(&choice.strategy));
    let sizes = Sizes {
        elements: query.bytes as usize,
        blocks: None,
        element_bytes: 1,
        wide_bytes: query.widening as usize,
        segment_bytes: choice.segment,
        spans_hosts: placement.hosts() > 1,
    };
    let segmentation = Segmentation::new(&Dimensions::new(&choice.strategy, task, &schedule), sizes);
    (Pattern::Tutti(choice.strategy), segmentation.segment as u64)
}
