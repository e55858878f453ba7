//! Other people's measurements and files.

use std::path::PathBuf;

use tutti_sim::fit::Tables;
use tutti_sim::workload::Rows;
use tutti_sim::{Cluster, Constants, Operation, Options, Simulator};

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

#[test]
fn the_constants_match_the_measured_tables() {
    let Some(folder) = data("measured") else { return };
    let mean = Tables::read(&folder).unwrap().scores(&Constants::default()).pop().unwrap();
    assert!(mean.error < 12.0 && mean.large_error.unwrap() < 7.0, "{mean:?}");
}

#[test]
fn a_fit_finds_a_cluster_that_is_slower_than_its_priors() {
    let (folder, cluster) = (tempfile::tempdir().unwrap(), h100(1));
    let row = |power: u32| {
        format!("{},{}\n", 1_u64 << power, 1.5 * predict(&cluster, nccl(""), Operation::Allgather, 1 << power).time_us)
    };
    std::fs::write(folder.path().join("a.csv"), format!("bytes,time_us\n{}", [12, 20, 28, 32].map(row).concat()))
        .unwrap();
    std::fs::write(
        folder.path().join("index.csv"),
        "Name;collective;gpu;nodes;gpus_per_node\r\n \r\na;allgather;h100;1;8",
    )
    .unwrap();
    let tables = Tables::read(folder.path()).unwrap();
    near(tables.scores(&Constants::default())[0].error, 100.0 / 3.0, 1e-6);
    std::fs::write(folder.path().join("fit.toml"), tables.fit().to_toml()).unwrap();
    assert!(tables.scores(&Constants::read(&folder.path().join("fit.toml")).unwrap())[0].error < 2.0);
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
fn answers_state_the_error_that_the_manual_does() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/simulator.md")).unwrap();
    let [all, large] = Constants::ERROR_PERCENT;
    assert!(manual.contains(&format!("leaves it out | {all} % | {large} % |")));
}
