//! Other people's measurements and files.

use std::path::PathBuf;

use tutti_sim::fit::{Measurements, Score, Setup};
use tutti_sim::workload::{Plan, Precision, Rows, Training};
use tutti_sim::{Accuracy, Blueprint, Cluster, Constants, Gpu, Operation, Options, Parallelism, Simulator, Subject};

use crate::{by_flows, h100, nccl, near, predict, refused};

fn data(folder: &str) -> Option<PathBuf> {
    let root = std::env::var_os("TUTTI_REFERENCE_DATA");
    if root.is_none() {
        tutti_test_support::skip("TUTTI_REFERENCE_DATA is not set");
    }
    Some(PathBuf::from(root?).join(folder))
}

fn files(folder: &str) -> impl Iterator<Item = PathBuf> {
    data(folder).into_iter().flat_map(|folder| folder.read_dir().unwrap()).map(|entry| entry.unwrap().path())
}

/// The errors of the built-in constants, in percent, with the summaries last.
fn errors(path: PathBuf, only: &[String]) -> Vec<Score> {
    Measurements::read(&[path], &Setup::default(), only).unwrap().scores(&Constants::default()).unwrap()
}

#[test]
fn the_constants_match_the_measured_tables() {
    let Some(folder) = data("measured") else { return };
    let mean = errors(folder.clone(), &[]).pop().unwrap();
    assert!(mean.error < 6.5 && mean.large_error.unwrap() < 4.5, "{mean:?}");
    let racks = errors(folder, &["gb".into()]);
    // The last table, an alltoall between racks, stays at a quarter of its NICs' rate.
    assert!(racks.len() == 8 && racks[..6].iter().all(|table| table.error < 15.0), "{racks:?}");
}

#[test]
fn the_constants_match_the_published_steps() {
    let Some(file) = data("steps/published.csv") else { return };
    let mut summaries = errors(file, &[]);
    summaries.retain(|score| score.cluster.is_none());
    assert_eq!(summaries.len(), 5);
    for Score { name, error, .. } in summaries {
        assert!(error < if name.contains("experts") { 25.0 } else { 6.0 }, "{name}: {error}");
    }
}

#[test]
fn simais_files_run() {
    for file in files("simai/workloads") {
        if file.to_string_lossy().contains("Llama65B_megatron") {
            refused(Rows::read(&file), ":2: the file declares 839 rows, but has 33");
            continue;
        }
        let rows = Rows::read(&file).unwrap();
        let (cluster, world) = (h100(rows.gpus().unwrap_or(32) / 8), rows.gpus().unwrap_or(32));
        let step = rows.workload(world).unwrap().run(&Simulator::new(&cluster, nccl("")).unwrap(), false).unwrap();
        assert!(step.total_us > step.stages[0].compute_us, "{file:?}");
        if world == 9216 {
            // SimAI's own figure for the computation.
            near(step.stages[0].compute_us, 4_542_795.0, 0.001);
            assert_eq!(step.microbatches, 24);
        }
    }
    for file in files("simai/topologies") {
        let cluster = Cluster::read(&file).unwrap();
        let time_us = |options: Options| predict(&cluster, options, Operation::Allreduce, 1 << 28).time_us;
        near(time_us(by_flows(nccl("tree"))), time_us(nccl("tree")), 0.05);
    }
}

#[test]
fn answers_state_the_errors_that_the_manual_does() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/simulator.md")).unwrap();
    let accuracy = |gpu, subject: Subject| {
        Accuracy::of(&Blueprint { nodes: 2, ..Blueprint::of(gpu) }.build().unwrap(), &nccl(""), subject)
    };
    for gpu in [Gpu::H100, Gpu::Gb200] {
        let Accuracy { error_percent, large_error_percent, .. } =
            accuracy(gpu, Subject::Call(Operation::Allreduce, 1, 8));
        assert!(manual.contains(&format!(
            "| **{} %** | **{} %** |",
            error_percent.unwrap(),
            large_error_percent.unwrap()
        )));
    }
    let mut stated = 0;
    for (model, &gpu) in ["gpt3-13b", "mixtral-8x7b"].iter().flat_map(|it| Gpu::ALL.iter().map(move |gpu| (it, gpu))) {
        let model = model.parse().unwrap();
        for &precision in Precision::ALL {
            let training = Training { precision, ..Training::default() };
            let plan = Plan::new(&model, gpu, Parallelism::new(8, 1, 1, 1).unwrap(), training);
            if let Some(error) = plan.ok().and_then(|plan| accuracy(gpu, Subject::Step(&plan)).step_error_percent) {
                assert!(manual.contains(&format!("| **{error} %** |")), "{gpu} {precision}");
                stated += 1;
            }
        }
    }
    assert_eq!(stated, 6);
}
