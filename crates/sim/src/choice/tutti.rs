//! Asks the choosers that Tutti's engines use.

use tutti_plan::gpu::{Chooser, Limits, Protocol, Route, Site, Survey, THREADS, Terms, Widening};
use tutti_plan::{ALGORITHMS, Algorithm, Constraints, Layout, Machine, Query, Strategy};

use super::{Decision, Request};
use crate::error::{ensure, error};
use crate::schedules::{Method, Pattern, Seats};
use crate::text::quoted;
use crate::{Gpu, Result};

/// The most bytes of a chunk in a tile of the host engine.
const SEGMENT_BYTES: u64 = 256 << 10;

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

    if cluster.gpu == Gpu::None {
        let pattern = query.map_or(Pattern::Messages, |query| {
            Pattern::Tutti(algorithm.map_or_else(|| on_hosts(&query, seats, nics), Strategy::Flat))
        });
        return Ok(Decision {
            pattern,
            protocol: Protocol::Simple,
            channels: 1,
            threads: 1,
            tile_bytes: SEGMENT_BYTES,
        });
    }
    let mut chooser = Chooser::new(terms, nics);
    chooser.algorithm = algorithm;
    chooser.protocols = Protocol::ALL.map(|protocol| options.protocol.is_none_or(|wanted| wanted == protocol));
    let (pattern, protocol) = match query.map(|query| chooser.collective(&query)) {
        Some(choice) => (Pattern::Tutti(choice.strategy), choice.protocol),
        None => (Pattern::Messages, chooser.message(bytes as usize, !terms.has_carried).0),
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

fn forced(name: &str, request: &Request) -> Result<&'static Algorithm> {
    let operation = request.operation;
    let is_able = |algorithm: &&Algorithm| operation.collective().is_some_and(|it| algorithm.supports(it));
    Algorithm::named(name).filter(is_able).ok_or_else(|| {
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

/// With a CPU for each rank.
fn on_hosts(query: &Query, seats: &Seats, rails: u32) -> Strategy {
    if seats.hosts() == 1 {
        return Strategy::Flat(tutti_plan::select(query, &Machine::shared_memory(query.ranks, query.ranks)));
    }
    let hosts: Vec<_> = (0..query.ranks).map(|rank| seats.host(rank)).collect();
    let layout = Layout::new(&[&hosts]).expect("a label for each rank is a layout");
    tutti_plan::Cluster { layout, cpus: seats.crowd, rails }.choose(query, &Constraints::default())
}
