//! Asks the selector that Tutti's engines use.

use tutti_plan::gpu::{Limits, Model, Protocol, Route, Site, Survey, THREADS, Terms, Widening};
use tutti_plan::segments::{Dimensions, Segmentation, Sizes};
use tutti_plan::{ALGORITHMS, Algorithm, Placement, Preferences, Query, Task, select};

use super::{Decision, Request};
use crate::error::{ensure, error};
use crate::schedules::{Method, Pattern, Seats};
use crate::text::quoted;
use crate::{Gpu, Result};

pub(super) fn decide(request: &Request) -> Result<Decision> {
    let Request { cluster, options, seats, operation, bytes } = *request;
    let terms = seats
        .terms
        .get_or_init(|| terms(cluster.gpu, seats, options.channels))
        .as_ref()
        .map_err(|cause| error!("{cause}"))?;
    let ranks = seats.ranks();
    let nics = seats.rails * cluster.ganged;
    let query = |collective| Query { collective, ranks, bytes, widening: options.widening() };
    let query = operation.collective().map(query);
    let algorithm = options.algorithm.as_deref().map(|name| forced(name, request)).transpose()?;
    let preferences = Preferences { algorithm, ..Preferences::default() };

    if cluster.gpu == Gpu::None {
        let (pattern, tile_bytes) = match query {
            Some(query) => on_hosts(&query, &preferences, seats, nics),
            None => (Pattern::Messages, bytes.max(1)),
        };
        return Ok(Decision { pattern, protocol: Protocol::Simple, channels: 1, threads: 1, tile_bytes });
    }
    let protocols = Protocol::ALL.map(|protocol| options.protocol.is_none_or(|wanted| wanted == protocol));
    let model = Model { terms, protocols, rails: nics };
    let (pattern, protocol) = match query.map(|query| model.collective(&query, &preferences)) {
        Some(choice) => (Pattern::Tutti(choice.strategy), choice.protocol),
        None => (Pattern::Messages, model.message(bytes as usize, !terms.has_carried).0),
    };
    if let Some(wanted) = options.protocol {
        ensure!(wanted == protocol, "Tutti cannot use {} among these ranks", wanted.name());
    }
    let chunks = pattern.schedule(operation, seats, 0).chunks;
    let route = match (&pattern, query) {
        (Pattern::Tutti(strategy), Some(query)) => {
            let widening = Widening { factor: query.widening as usize, of_inputs: false, of_levels: false };
            Route::of_collective(terms, strategy, query.collective, widening)
        }
        _ => Route::of_message(!terms.has_carried),
    };
    let spread = route.spread(terms, protocol, bytes.div_ceil(chunks.into()) as usize);
    Ok(Decision {
        pattern,
        protocol,
        channels: spread.channels as u32,
        threads: THREADS,
        tile_bytes: (spread.slice_bytes * spread.channels) as u64,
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
fn terms(gpu: Gpu, seats: &Seats, channels: Option<u32>) -> Result<Terms, String> {
    let multiprocessors = gpu.datasheet().multiprocessors;
    let site = |rank| Site {
        host: seats.host(rank),
        process: rank.into(),
        gpu: u128::from(rank).to_le_bytes(),
        multiprocessors,
    };
    let survey = Survey { is_whole: true, has_direct: seats.crowd > 1, has_long_stores: true };
    Terms::new(&(0..seats.ranks()).map(site).collect::<Vec<_>>(), survey, Limits { channels, ..Limits::default() })
}

/// The host engine's strategy, with a CPU for each rank, and the bytes of a chunk in one of its segments.
fn on_hosts(query: &Query, preferences: &Preferences, seats: &Seats, rails: u32) -> (Pattern, u64) {
    let hosts: Vec<_> = (0..query.ranks).map(|rank| seats.host(rank)).collect();
    let placement = Placement::new(&[&hosts], seats.crowd, rails).expect("a label for each rank is a layout");
    let (choice, _) = select(&placement, query, preferences, None);
    let task = Task { collective: query.collective, ranks: query.ranks, rank: 0, root: 0 };
    let schedule = choice.strategy.schedule(&task, placement.layout(&choice.strategy));
    let sizes = Sizes {
        elements: query.bytes as usize,
        blocks: None,
        element_bytes: 1,
        wide_bytes: query.widening as usize,
        segment_bytes: choice.segment,
    };
    let segmentation = Segmentation::new(&Dimensions::new(&choice.strategy, task, &schedule), sizes);
    (Pattern::Tutti(choice.strategy), segmentation.segment as u64)
}
