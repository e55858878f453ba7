//! Asks the simulator questions whose answers are known.

mod calls;
mod files;
mod fits;
mod models;
mod properties;
mod reference;
mod steps;
mod stored;
mod sweeps;

use tutti_sim::{Blueprint, Cluster, Fidelity, Gpu, Library, Operation, Options, Prediction, Simulator};

fn h100(nodes: u32) -> Cluster {
    Blueprint { nodes, ..Blueprint::of(Gpu::H100) }.build().unwrap()
}

fn nccl(algorithm: &str) -> Options {
    Options {
        library: Library::Nccl,
        algorithm: (!algorithm.is_empty()).then(|| algorithm.into()),
        ..Options::default()
    }
}

fn by_flows(options: Options) -> Options {
    Options { fidelity: Fidelity::Flow, ..options }
}

fn predict(cluster: &Cluster, options: Options, operation: Operation, bytes: u64) -> Prediction {
    Simulator::new(cluster, options).unwrap().everyone().predict(operation, bytes).unwrap()
}

#[track_caller]
fn near(found: f64, expected: f64, share: f64) {
    assert!((found / expected - 1.0).abs() <= share, "{found} is not within {share} of {expected}");
}

#[track_caller]
fn refused<T>(result: tutti_sim::Result<T>, text: &str) {
    let cause = result.err().expect("it is refused").to_string();
    assert!(cause.contains(text), "{text:?} in {cause}");
}
