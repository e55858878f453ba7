//! Made-up machines, for what the recorded ones lack.

use proptest::prelude::*;
use tutti_mock_cuda::sysfs::Tree;
use tutti_topology::{BusId, Counts, IdSet, Locality, PortKind};

use crate::{detect, ids, source, to_gpus, to_nics};

const LEFT: &str = "0000:00:01.0/0000:01:00.0";
const RIGHT: &str = "0000:80:01.0/0000:81:00.0";

/// Two nodes. The first has a switch with a GPU and a NIC, a second switch beneath that, and a NIC on its own.
pub fn server() -> Tree {
    let tree = Tree::regular(2, 2, 2, 2);
    tree.gpu(&format!("{LEFT}/0000:02:00.0/0000:03:00.0"), 0);
    tree.nic(&format!("{LEFT}/0000:02:01.0/0000:04:00.0"), 0, "near", 200_000);
    tree.gpu(&format!("{LEFT}/0000:02:02.0/0000:05:00.0/0000:06:00.0/0000:07:00.0"), 0);
    tree.nic("0000:00:02.0/0000:10:00.0", 0, "local", 200_000);
    tree.gpu(&format!("{RIGHT}/0000:82:00.0/0000:83:00.0"), 1);
    tree.nic(&format!("{RIGHT}/0000:82:01.0/0000:84:00.0"), 1, "far", 200_000);
    tree
}

#[test]
fn paths_follow_the_switches() {
    let tree = server();
    tree.nic("0000:f0:00.0", -1, "adrift", -1);
    let machine = detect(tree.path());
    assert_eq!(machine.counts(), Counts { packages: 2, numa_nodes: 2, l3_caches: 4, cores: 8, threads: 16 });
    assert_eq!([0, 1, 2].map(|gpu| to_nics(&machine, gpu)), ["PIX PHB SYS ?", "PXB PHB SYS ?", "SYS SYS PIX ?"]);
    assert_eq!(to_gpus(&machine, 0), "LOC PXB SYS");
    assert_eq!((machine.nics[3].numa_node, machine.nics[3].mbit()), (None, None));
    assert_eq!(machine.cpus_beside(&machine.gpus[2]), Ok(&ids("4-7,12-15")));
}

#[test]
fn a_gpu_of_unknown_node_is_beside_all_cpus_only_if_there_is_one_node() {
    for (nodes, beside) in [(1, Some(ids("0-1"))), (2, None)] {
        let tree = Tree::regular(nodes, 1, 2, 1);
        tree.gpu("0000:00:04.0", -1);
        tree.file("sys/bus/pci/devices/0000:00:04.0/local_cpulist", format!("0-{}", 2 * nodes - 1));
        let machine = detect(tree.path());
        assert_eq!((machine.gpus[0].numa_node, machine.cpus_beside(&machine.gpus[0]).ok()), (None, beside.as_ref()));
    }
}

#[test]
fn a_link_has_the_most_that_both_ends_can_do() {
    let tree = server();
    for (bus_id, most, lanes) in [("0000:03:00.0", "32.0 GT/s PCIe", 16), ("0000:02:00.0", "16.0 GT/s PCIe", 16)] {
        let file = |name: &str, text: &str| tree.file(&format!("sys/bus/pci/devices/{bus_id}/{name}"), text);
        file("max_link_speed", most);
        file("max_link_width", &lanes.to_string());
        file("current_link_speed", "2.5 GT/s PCIe");
        file("current_link_width", "16");
    }
    let machine = detect(tree.path());
    assert_eq!(machine.pci_gbyte(machine.gpus[0].bus_id).map(|it| (it * 10.0).round()), Some(315.0));
}

#[test]
fn the_nearest_nic_is_by_switch_then_by_node_and_ties_go_in_turn() {
    let (machine, names) = (detect(server().path()), ["far", "local", "near", "absent"]);
    let nearest = |gpu: Option<usize>, cpus, turn| {
        names[machine.nearest_nic(&names, gpu.map(|at| machine.gpus[at].bus_id), &ids(cpus), turn).unwrap()]
    };
    assert_eq!([0, 1, 2].map(|turn| nearest(None, "0-1", turn)), ["local", "near", "local"]);
    assert_eq!([0, 1].map(|turn| nearest(None, "4", turn)), ["far", "far"]);
    assert_eq!([0, 1, 2].map(|turn| nearest(None, "0-15", turn)), ["far", "local", "near"]);
    assert_eq!([0, 1, 2].map(|gpu| nearest(Some(gpu), "4", 0)), ["near", "near", "far"]);
    assert_eq!(machine.nearest_nic(&["absent"], None, &ids("0"), 0), None);
    assert_eq!(machine.nearest_nic(&["0000:84:00.0", "0000:10:00.0"], None, &ids("0"), 0), Some(1));

    let tree = Tree::regular(3, 1, 1, 1);
    tree.nic("0000:01:00.0", 0, "two_hops", 1000);
    tree.nic("0000:02:00.0", 1, "one_hop", 1000);
    let names = ["two_hops", "one_hop"];
    assert_eq!(source(tree.path()).detect_nics(&names).unwrap().nearest_nic(&names, None, &ids("2"), 0), Some(1));
}

#[test]
fn stacked_interfaces_belong_to_the_hardware_beneath() {
    let tree = server();
    for (name, lowers) in
        [("bond0", &["near", "far"][..]), ("bond0.7", &["bond0"]), ("docker0", &[]), ("knot", &["knot"])]
    {
        tree.file(&format!("sys/devices/virtual/net/{name}/operstate"), "up");
        tree.link(&format!("sys/class/net/{name}"), &format!("devices/virtual/net/{name}"));
        lowers.iter().for_each(|lower| _ = tree.file(&format!("sys/class/net/{name}/lower_{lower}"), ""));
    }
    assert_eq!(source(tree.path()).hardware_interfaces(), ["bond0", "bond0.7", "far", "local", "near"]);
    let machine = detect(tree.path());
    assert_eq!(Vec::from_iter(machine.nics_named("bond0.7").map(|nic| nic.name())), ["near", "far"]);
    assert_eq!((machine.nics[0].ports[1].kind, machine.nics[0].mbit()), (Some(PortKind::Stacked), Some(200_000)));
}

#[test]
fn a_locality_is_known_only_where_a_mask_is_confined() {
    let tree = server();
    let of = |cpus| source(tree.path()).locality(&ids(cpus));
    assert_eq!(of("6,15"), Locality { node: Some(1), l3: Some(6) });
    assert_eq!(of("1-2"), Locality { node: Some(0), l3: None });
    assert_eq!(of("3-4"), Locality::default());
}

fn quota_of(files: &[(&str, &str)]) -> Option<f64> {
    let tree = Tree::empty();
    files.iter().for_each(|(name, text)| _ = tree.file(name, text));
    source(tree.path()).cpu_quota()
}

#[test]
fn the_tightest_ancestor_sets_the_quota() {
    let files = [
        ("proc/self/cgroup", "0::/pod/job"),
        ("sys/fs/cgroup/pod/job/cpu.max", "max 100000"),
        ("sys/fs/cgroup/pod/cpu.max", "250000 100000"),
        ("sys/fs/cgroup/cpu.max", "800000 100000"),
    ];
    assert_eq!((quota_of(&files), quota_of(&files[..2])), (Some(2.5), None));
    let mut files = [
        ("proc/self/cgroup", "5:memory:/a\n4:cpu,cpuacct:/a\n0::/"),
        ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"),
        ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000"),
    ];
    assert_eq!(quota_of(&files), Some(0.5));
    files[2].1 = "-1";
    assert_eq!(quota_of(&files), None);
}

#[test]
fn what_is_allowed_is_within_the_cpuset_and_the_mask_and_the_kind_ignores_both() {
    let tree = server();
    let kind = source(tree.path()).kind();
    tree.file("proc/self/cgroup", "0::/job/step");
    tree.file("sys/fs/cgroup/job/step/cpuset.cpus", "");
    tree.file("sys/fs/cgroup/job/cpuset.cpus.effective", "2-5,40");
    tree.file("sys/fs/cgroup/job/cpuset.mems.effective", "1");
    tree.file("proc/self/status", "Name:\tx\nCpus_allowed_list:\t3-9");
    let machine = detect(tree.path());
    assert_eq!((&machine.allowed.cpus, &machine.allowed.numa_nodes), (&ids("3-5"), &ids("1")));
    assert_eq!(machine.usable(), Counts { packages: 2, numa_nodes: 1, l3_caches: 2, cores: 3, threads: 3 });
    assert_eq!((&*kind, &kind), ("unknown-16cpus-2nodes", &source(tree.path()).kind()));
}

#[test]
fn a_bare_or_garbled_tree_leaves_things_unknown() {
    let tree = Tree::empty();
    let error = source(tree.path()).detect().unwrap_err().to_string();
    assert!(error.contains("has no sys/devices/system/cpu"), "{error}");
    tree.file("sys/devices/system/cpu/online", "0-4294967295");
    tree.file("sys/devices/system/cpu/cpu3/topology/thread_siblings_list", "three");
    tree.link(
        "sys/devices/system/cpu/cpu3/topology/core_siblings_list",
        "devices/system/cpu/cpu3/topology/core_siblings_list",
    );
    let machine = detect(tree.path());
    assert_eq!((&machine.cpus, machine.numa_nodes.len(), machine.cores.len()), (&ids("3"), 0, 0));
}

#[test]
fn bus_ids_read_in_every_spelling() {
    for text in ["0000:3b:00.0", "00000000:3B:00.0", "3b:00.0", " 0:3b:0.0\n"] {
        assert_eq!(text.parse::<BusId>().unwrap().to_string(), "0000:3b:00.0");
    }
    assert_eq!("10000:E1:00.7".parse::<BusId>().unwrap().to_string(), "10000:e1:00.7");
    assert!(["", "3", "3b:00", "0000:3b0:00.0", "a:b:c:d.0"].iter().all(|text| text.parse::<BusId>().is_err()));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn lists_and_masks_spell_the_same_sets(words in prop::collection::vec(any::<u32>(), 1..70)) {
        let mask = Vec::from_iter(words.iter().rev().map(|word| format!("{word:08x}"))).join(",");
        let expected: IdSet = (0..32 * words.len() as u32).filter(|id| words[*id as usize / 32] >> (id % 32) & 1 == 1).collect();
        prop_assert_eq!(IdSet::from_mask(&mask), Some(expected.clone()));
        prop_assert_eq!(IdSet::from_list(&expected.to_string()), Some(expected));
    }
}
