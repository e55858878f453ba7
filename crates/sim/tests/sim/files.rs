//! The readers, on files that are sound, untidy, wrong and mangled.

use tutti_sim::workload::Rows;
use tutti_sim::{Blueprint, Cluster, Gpu, Network, Operation, Options, Routing, Simulator};

use crate::{by_flows, nccl, near, refused};

const WORKLOAD: &str = "\
HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 2 ep: 2 pp: 2 vpp: 1 ga: 2 all_gpus: 16 checkpoints: 0 pp_comm 4096.0
3
sync -1 1 NONE 0 1 NONE 0 1 REDUCESCATTER_DP_EP 1000000 100
layer -1 5000 ALLTOALL_EP 65536 7000 ALLGATHER 0 1 NONE 0 100
layer -1 5000 ALLTOALL_EP 65536 7000 ALLGATHER 0 1 NONE 0 100
";
const TOPOLOGY: &str = "\
9 2 2 3 10 A100
4 5 6 7 8
0 4 2400Gbps 0.000025ms 0
1 4 2400Gbps 0.000025ms 0
2 5 2400Gbps 0.000025ms 0
3 5 2400Gbps 0.000025ms 0
0 6 100Gbps 0.0005ms 0
1 6 100Gbps 0.0005ms 0
2 7 100Gbps 0.0005ms 0
3 7 100Gbps 0.0005ms 0
6 8 400Gbps 0.0005ms 0
7 8 400Gbps 0.0005ms 0
";
const CLUSTER: &str = "\
version = 1
nodes = 4
[host]
gpu = \"b200\"
gpus_per_node = 2
nic_gbit = 800
[fabric]
kind = \"roce\"
shape = \"dual_plane\"
leaf_ports = 2
oversubscription = 2
routing = \"hashed\"
";

fn untidy(text: &str) -> [String; 4] {
    [text.replace('\n', "\r\n"), text.replace(' ', " \t "), text.replace('\n', "\n \n"), text.trim_end().into()]
}

#[test]
fn untidy_files_read_as_tidy_ones() {
    for text in untidy(WORKLOAD).into_iter().chain([WORKLOAD.replace("ALLTOALL_EP", "AllToAll_ep")]) {
        assert_eq!(Rows::parse("w", &text).unwrap(), Rows::parse("w", WORKLOAD).unwrap());
    }
    for tidy in [TOPOLOGY, CLUSTER] {
        for text in untidy(tidy) {
            assert_eq!(Cluster::parse("c", &text).unwrap(), Cluster::parse("c", tidy).unwrap());
        }
    }
    let cluster = Cluster::parse("c", CLUSTER).unwrap();
    assert_eq!(
        (cluster.gpus(), cluster.gpu, cluster.network, cluster.routing),
        (8, Gpu::B200, Network::Roce, Routing::Hashed)
    );
}

#[test]
fn mistakes_are_named_with_their_lines() {
    let workload = |from, to| Rows::parse("w", &WORKLOAD.replacen(from, to, 1)).and_then(|rows| rows.workload(16));
    refused(workload("\n3\n", "\n839\n"), "w:2: the file declares 839 rows, but has 3");
    refused(workload("\n3\n", "\n2\n"), "w:2: the file declares 2 rows, but has 3");
    refused(workload("ALLTOALL_EP", "ALLTOSOME"), "w:4: `ALLTOSOME` is not a known collective");
    refused(workload("5000", "nan"), "w:4: a time in nanoseconds must be");
    refused(workload("pp: 2", "pp: 3"), "w:1: tensor 2 x pipeline 3 x expert 2 = 12 does not divide");
    refused(Cluster::parse("t", &TOPOLOGY.replace("7 8 400", "6 8 400")), "t:9: the fabric is disconnected");
    refused(Cluster::parse("t", &TOPOLOGY.replace("3 10", "3 11")), "t:1: the header declares 11 links");
    refused(Cluster::parse("c", &CLUSTER.replace("version = 1", "version = 2")), "c:1: version 2");
    refused(Cluster::parse("c", &CLUSTER.replace("= 800", "= -1")), "c:6: nic_gbit: `-1` is not a rate");
    refused(Cluster::parse("c", &CLUSTER.replace("kind", "kinds")), "c:8: `kinds` is not a known key here");
    refused(Cluster::parse("c", &CLUSTER.replace("\"roce\"", "roce")), "c:8: `kind = roce` is not TOML");
    refused(Cluster::parse("c", &CLUSTER.replace("nodes = 4", "")), "the key `nodes` is missing");
}

#[test]
fn a_host_comes_from_tutti_topo() {
    let folder = tempfile::tempdir().unwrap();
    let gpu = serde_json::json!({ "name": "NVIDIA A100-SXM4-40GB", "links": [{ "to": "switch", "count": 8 }] });
    let nic = |mbit| serde_json::json!({ "mbit": mbit, "ports": [{ "name": "a", "kind": null }, { "name": "efa_0", "kind": "rdma" }] });
    let report = serde_json::json!({ "version": 1, "gpus": [gpu, gpu], "nics": [nic(100_000), nic(1000)] });
    std::fs::write(folder.path().join("host.json"), report.to_string()).unwrap();
    std::fs::write(folder.path().join("c.toml"), "version = 1\nnodes = 3\nhost.topo = \"host.json\"").unwrap();
    let usual = Blueprint { nodes: 3, gpus_per_node: 2, network: Network::Efa, ..Blueprint::of(Gpu::A100) };
    let expected = Blueprint { nvlink_gbyte: 200.0, nics_per_node: Some(1), nic_gbit: 100.0, ..usual };
    assert_eq!(Cluster::read(&folder.path().join("c.toml")).unwrap(), expected.build().unwrap());
}

#[test]
fn a_gpu_is_known_by_a_whole_word_of_its_name() {
    let gpu = |name| Cluster::parse("t", &TOPOLOGY.replace("A100", name)).map(|cluster| cluster.gpu);
    let known = ["H20", "h200", "NVIDIA_H800", "A100-SXM4-80GB"].map(|name| gpu(name).unwrap());
    assert_eq!(known, [Gpu::H20, Gpu::H200, Gpu::H100, Gpu::A100]);
    for name in ["GB20", "RTX_A1000", "none"] {
        refused(gpu(name), "not a known type of GPU");
    }
}

#[test]
fn a_cluster_files_numbers_may_have_units() {
    let text = CLUSTER.replace("= 800", "= '800G'").replace("oversubscription = 2", "oversubscription = '2:1'");
    assert_eq!(Cluster::parse("c", &text).unwrap(), Cluster::parse("c", CLUSTER).unwrap());
}

#[test]
fn a_topology_needs_no_nvswitch() {
    let fabric = "0 4 100Gbps 0ms 0\n1 4 100Gbps 0ms 0\n2 4 100Gbps 0ms 0\n3 4 100Gbps 0ms 0\n";
    let direct = "0 1 800Gbps 0ms 0\n2 3 800Gbps 0ms 0\n";
    let send_gbit = |text: String, pair: [u32; 2]| {
        let cluster = Cluster::parse("t", &text).unwrap();
        let simulator = Simulator::new(&cluster, nccl("")).unwrap();
        8.0 * simulator.team(vec![pair.into()]).unwrap().predict(Operation::Send, 1 << 34).unwrap().algbw_gb_s
    };
    near(send_gbit(format!("5 2 0 1 4 A100\n4\n{fabric}"), [0, 1]), 100.0, 0.03);
    near(send_gbit(format!("5 2 0 1 6 A100\n4\n{fabric}{direct}"), [0, 2]), 100.0, 0.03);
    assert!((500.0..800.0).contains(&send_gbit(format!("5 2 0 1 6 A100\n4\n{fabric}{direct}"), [0, 1])));
    refused(Cluster::parse("t", &format!("5 2 0 1 5 A100\n4\n{fabric}0 2 800Gbps 0ms 0")), "consecutive GPUs");
}

#[test]
fn a_host_from_a_clouds_file_has_all_its_adapters_and_needs_its_gpus_named() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("host.json");
    let port = serde_json::json!({ "name": "mlx5", "kind": "rdma", "mbit": 400_000 });
    let nic = serde_json::json!({ "mbit": 1_600_000, "ports": [port, port, port, port] });
    let report = serde_json::json!({ "version": 1, "cores": [], "gpus": [], "nics": [nic, nic] });
    std::fs::write(&file, report.to_string()).unwrap();
    refused(Blueprint::of_host(&file, None), "does not list the GPUs; name their model with --gpu");
    let host = Blueprint::of_host(&file, Some(Gpu::B200)).unwrap();
    assert_eq!((host.nics(), host.nic_gbit), (8, 400.0));
}

#[test]
fn every_cable_of_a_topology_has_its_delay_in_every_group() {
    for options in [nccl("ring"), by_flows(nccl("ring"))] {
        let time_us = |text: &str, groups: [[u32; 2]; 2]| {
            let cluster = Cluster::parse("t", text).unwrap();
            let simulator = Simulator::new(&cluster, options.clone()).unwrap();
            simulator.team(groups.map(Vec::from).into()).unwrap().predict(Operation::Allreduce, 1024).unwrap().time_us
        };
        // Only the second group crosses the long cable, on both hops of its ring.
        for (cable, groups) in [("3 7 100Gbps ", [[0, 2], [1, 3]]), ("3 5 2400Gbps ", [[0, 1], [2, 3]])] {
            let line = TOPOLOGY.lines().find(|line| line.starts_with(cable)).unwrap();
            let long = TOPOLOGY.replace(line, &format!("{cable}10ms 0"));
            near(time_us(&long, groups) - time_us(TOPOLOGY, groups), 20_000.0, 0.001);
        }
    }
}

#[test]
fn unknown_keys_of_a_header_are_skipped_with_a_note() {
    let [mut noted, plain] = [&WORKLOAD.replace("pp: 2", "note: 3 pp: 2"), WORKLOAD]
        .map(|text| Rows::parse("w", text).unwrap().workload(16).unwrap());
    assert!(noted.notes.pop().unwrap().ends_with("skipped: `note` `3`"));
    assert_eq!(noted, plain);
}

/// Swaps, drops or repeats a few words and lines.
fn mangled(text: &str, random: &mut fastrand::Rng) -> String {
    const ODD: [&str; 16] =
        ["0", "1", "2", "3", "7", "8", "-1", "4294967295", "1e308", "1e-9", "nan", "inf", "", "é\0", "ga:", "0Gbps"];
    let mut lines: Vec<Vec<&str>> = text.lines().map(|line| line.split(' ').collect()).collect();
    for _ in 0..random.u8(1..4) {
        let (line, other) = (random.usize(..lines.len()), lines[random.usize(..lines.len())].clone());
        let word = random.usize(..lines[line].len());
        match random.u8(..10) {
            0 => drop(lines.remove(line)),
            1 => lines[line] = other,
            2 | 3 => lines[line][word] = other[random.usize(..other.len())],
            _ => lines[line][word] = ODD[random.usize(..ODD.len())],
        }
    }
    lines.iter().map(|words| words.join(" ") + "\n").collect()
}

#[test]
fn mangled_files_are_refused_by_name_or_give_a_time() {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(3000, |rounds| rounds.parse().unwrap());
    let (mut random, mut timed, cluster) = (fastrand::Rng::with_seed(8), [0; 3], crate::h100(2));
    let simulator = Simulator::new(&cluster, Options::default()).unwrap();
    for (kind, tidy) in [WORKLOAD, TOPOLOGY, CLUSTER].into_iter().enumerate().cycle().take(3 * rounds) {
        let text = mangled(tidy, &mut random);
        let is_by_flows = random.bool();
        let time_us = match kind {
            0 => Rows::parse("file", &text)
                .and_then(|rows| rows.workload(16))
                .map(|it| it.run(&simulator, false).unwrap().total_us),
            _ => Cluster::parse("file", &text).map(|cluster| {
                let options = if is_by_flows && cluster.gpus() <= 64 { by_flows(nccl("")) } else { Options::default() };
                Simulator::new(&cluster, options)
                    .unwrap()
                    .everyone()
                    .predict(Operation::Allreduce, 1 << 20)
                    .unwrap()
                    .time_us
            }),
        };
        match time_us {
            Ok(time_us) => assert!(time_us.is_finite() && time_us > 0.0, "{text}"),
            Err(ref cause) => assert!(cause.to_string().starts_with("file:"), "{cause}\n{text}"),
        }
        timed[kind] += usize::from(time_us.is_ok());
    }
    assert!(timed.iter().all(|&count| count > rounds / 200), "{timed:?}");
}
