//! `tutti topo`, and `tutti run --bind`.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;
use tutti_mock_cuda::sysfs::{GPUS, Tree};
use tutti_test_support::skip;
use tutti_topology::affinity;

use crate::explain::keys;
use crate::{TUTTI, finish, json, printed, refused, tutti};

/// Two nodes, with a GPU and a NIC under one switch, a GPU on the other node, and a NIC that does not know its node.
fn server() -> Tree {
    let tree = Tree::regular(2, 1, 2, 2);
    tree.gpu("0000:00:01.0/0000:01:00.0/0000:02:00.0/0000:03:00.0", 0);
    tree.nic("0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:04:00.0", 0, "near", 200_000);
    tree.gpu("0000:80:00.0", 1);
    tree.nic("0000:f0:00.0", -1, "adrift", -1);
    tree
}

fn topo(tree: &Tree, words: &str) -> Command {
    let mut command = tutti(&format!("topo {words} --sysroot"));
    command.arg(tree.path());
    command
}

#[test]
fn the_tree_and_the_paths_are_printed() {
    let expected = "\
Machine
├─ Package 0
│  └─ NUMA node 0, 16 GiB, CPUs 0-1,4-5
│     ├─ L3 32 MiB, CPUs 0-1,4-5
│     │  └─ 2 cores, CPUs 0-1,4-5, 2 threads, L2 1 MiB
│     └─ PCI switch 0000:01:00.0
│        ├─ GPU0 0000:03:00.0
│        └─ NIC0 0000:04:00.0, near 200 Gbit/s
├─ Package 1
│  └─ NUMA node 1, 16 GiB, CPUs 2-3,6-7
│     ├─ L3 32 MiB, CPUs 2-3,6-7
│     │  └─ 2 cores, CPUs 2-3,6-7, 2 threads, L2 1 MiB
│     └─ GPU1 0000:80:00.0
└─ NUMA node unknown
   └─ NIC1 0000:f0:00.0, adrift

In all: 2 packages, 2 NUMA nodes, 2 L3 caches, 4 cores, 8 threads, 2 GPUs, 2 NICs
";
    let shown = printed(&mut topo(&server(), ""));
    assert!(shown.starts_with(expected), "{shown}");
    assert!(shown.contains("      NIC0  NIC1\nGPU0   PIX     ?\nGPU1   SYS     ?\n"), "{shown}");
    assert!(printed(&mut topo(&server(), "--all")).contains("PCI bridge 0000:02:01.0, class 060400"));
}

#[test]
fn json_has_the_fixed_keys_and_null_for_what_is_unknown() {
    let tree = server();
    tree.gpu("0000:e0:00.0", -1);
    let machine = json(&mut topo(&tree, ""));
    assert_eq!((&machine["version"], &machine["kind"]), (&json!(1), &json!("unknown-8cpus-2nodes")));
    assert_eq!((&machine["numa_nodes"][1]["id"], &machine["numa_nodes"][1]["cpus"]), (&json!(1), &json!([2, 3, 6, 7])));
    let gpus = machine["gpus"].as_array().unwrap().iter().map(|gpu| json!([gpu["bus_id"], gpu["numa_node"]]));
    assert_eq!(json!(Vec::from_iter(gpus)), json!([["0000:03:00.0", 0], ["0000:80:00.0", 1], ["0000:e0:00.0", null]]));
    assert_eq!(machine["paths"]["gpu_to_nic"], json!([["PIX", null], ["SYS", null], [null, null]]));

    // The keys are the names of fields, which must therefore stay.
    for (object, names) in [
        (
            "",
            "allowed architecture caches cores counts cpu_model cpus gpus kind nics numa_nodes packages paths pci \
             usable version warnings",
        ),
        ("/allowed", "cpu_quota cpus numa_nodes"),
        ("/counts", "cores l3_caches numa_nodes packages threads"),
        ("/packages/0", "cpus id"),
        ("/numa_nodes/0", "cpus distances id memory_bytes"),
        ("/caches/0", "bytes cpus kind level line_bytes"),
        ("/cores/0", "capacity cpus"),
        ("/pci/0", "bus_id class device gigatransfers lanes numa_node parent switch vendor"),
        ("/gpus/0", "bus_id c2c_mbyte capability cpus links memory_node name numa_node ordinal pci_gbyte uuid"),
        ("/nics/0", "bus_id mbit name numa_node ports"),
        ("/nics/0/ports/0", "is_up kind mbit name"),
    ] {
        assert_eq!(keys(machine.pointer(object).unwrap()), names);
    }
}

#[test]
fn names_stay_text_in_the_picture_and_on_the_terminal() {
    let tree = Tree::empty();
    let text = r#"<system><cpu numaid="0"><nic><net name="a&quot;];\N&amp;lt;&#x9b;2J"/></nic></cpu></system>"#;
    let show = |words| printed(tutti(words).arg(tree.file("a.xml", text)));
    assert!(show("topo --nccl-xml").contains(r#"NIC0, a"];\N&lt;?2J"#));
    let picture = show("topo --dot --nccl-xml");
    let Ok(mut dot) = Command::new("dot").arg("-Tsvg").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn() else {
        return skip("Graphviz is not installed");
    };
    dot.stdin.take().unwrap().write_all(picture.as_bytes()).unwrap();
    let drawn = String::from_utf8(dot.wait_with_output().unwrap().stdout).unwrap();
    assert!(drawn.contains(r">a&quot;];\N&amp;lt;?2J</text>"), "{drawn}");
}

#[test]
fn nodes_with_one_mask_stand_side_by_side() {
    let tree = Tree::empty();
    let file = tree.file("a.xml", "<system><cpu numaid='0' affinity='f'/><cpu numaid='1' affinity='f'/></system>");
    let shown = printed(tutti("topo --nccl-xml").arg(file));
    assert!(shown.starts_with("Machine\n├─ NUMA node 0, CPUs 0-3\n└─ NUMA node 1, CPUs 0-3\n"), "{shown}");
}

#[test]
fn a_wrong_root_or_file_is_named() {
    let tree = Tree::empty();
    refused(&mut topo(&tree, ""), "has no sys/devices/system/cpu");
    refused(&mut tutti("topo --sysroot /nonesuch"), "cannot read the directory /nonesuch");
    for words in ["topo", "explain barrier -n 2"] {
        refused(tutti(words).env("TUTTI_TOPOLOGY_FILE", "/none.xml"), "cannot read the topology file /none.xml");
        refused(tutti(words).env("TUTTI_TOPOLOGY_FILE", tree.file("b.xml", "<system>\n<cpu")), "b.xml");
    }
    let mut job = tutti("run -n 2");
    let (code, _, errors) = finish(job.args([TUTTI, "explain", "barrier"]).env("TUTTI_TOPOLOGY_FILE", "/none.xml"));
    assert!(code == Some(1) && errors.contains("cannot read the topology file /none.xml"), "{errors}");
    refused(tutti("topo --nccl-xml").arg(tree.file("a.xml", "<system>\n<cpu numaid='x'/></system>")), "line 2");
    refused(&mut tutti("topo --nccl-xml /dev/zero"), "larger than 1 MiB");
}

fn with_gpus(words: &str) -> Command {
    let mut command = tutti(words);
    command.env("LD_LIBRARY_PATH", tutti_mock_cuda::DIRECTORY);
    command
}

#[test]
fn nvidias_libraries_add_links_memory_nodes_and_ordinals() {
    let of = |machine: &serde_json::Value, at: usize| {
        machine["gpus"].as_array().unwrap().iter().find(|gpu| gpu["bus_id"] == GPUS[at]).unwrap().clone()
    };
    let machine = json(&mut with_gpus("topo"));
    let link = json!([{ "kind": "nvlink", "to": "gpu", "target": GPUS[1], "count": 2 }]);
    assert_eq!((&of(&machine, 0)["links"], &of(&machine, 0)["memory_node"]), (&link, &json!(null)));
    let last = of(&machine, 3);
    assert_eq!([&last["ordinal"], &last["memory_node"], &last["c2c_mbyte"]], [3, 250, 450_000]);

    let machine = json(with_gpus("topo").env("MOCK_NVML_FAILS", "1"));
    assert_eq!(machine["warnings"], json!(["NVLinks may be missing: NVML cannot start: Driver Not Loaded"]));
    assert_eq!((&of(&machine, 0)["links"], &of(&machine, 2)["ordinal"]), (&json!([]), &json!(2)));
}

#[test]
fn topo_says_where_ranks_would_go() {
    let places = printed(&mut topo(&server(), "--bind GPU -n 2"));
    let expected = "rank 0: CPUs 0-1,4-5, NUMA node 0, beside GPU 0000:03:00.0\n\
                    rank 1: CPUs 2-3,6-7, NUMA node 1, beside GPU 0000:80:00.0\n";
    assert_eq!(places, expected);
    let all = json(&mut topo(&server(), "--bind core -n 3"));
    let last = json!({ "rank": 2, "cpus": [2, 6], "numa_nodes": [1], "gpu": null });
    assert_eq!((&all["version"], &all["bindings"][2]), (&json!(1), &last));
}

#[test]
fn run_binds_ranks_where_it_says_and_within_its_own_mask() {
    let Some(&[one, other]) = Vec::from_iter(affinity::current().iter()).first_chunk() else {
        return skip("it needs two CPUs");
    };
    let tree = Tree::empty();
    tree.file("sys/devices/system/cpu/online", format!("{one},{other}"));
    for (node, cpu) in [other, one].into_iter().enumerate() {
        tree.file(&format!("sys/devices/system/node/node{node}/cpulist"), cpu);
        GPUS.iter().skip(1 - node).step_by(2).for_each(|gpu| tree.gpu(gpu, node as i32));
    }
    let masks = |command: &mut Command| {
        let script = "echo rank $TUTTI_RANK: CPU $(sed -n 's/^Cpus_allowed_list:\\s*//p' /proc/self/status)";
        let (code, out, errors) = finish(command.args(["sh", "-c", script]));
        let mut lines = Vec::from_iter(out.lines());
        lines.sort_unstable();
        assert!(code == Some(0) && lines.iter().all(|line| errors.contains(line)), "{out}{errors}");
        Vec::from_iter(lines.iter().map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()))
    };
    let run = |words| masks(with_gpus(&format!("run --report-bindings {words}")).env("TUTTI_SYSROOT", tree.path()));
    assert_eq!(run("-n 4 --bind numa"), [other, other, one, one]);
    assert_eq!(run("-n 3 --bind gpu"), [one, other, one]);

    // The thread's mask is its children's.
    affinity::narrow(&vec![other].into(), "the test").unwrap();
    assert_eq!(masks(&mut tutti("run -n 2 --bind --report-bindings")), [other; 2]);
    refused(with_gpus("run -n 2 --bind gpu true").env("TUTTI_SYSROOT", tree.path()), "may run only on");
    refused(&mut tutti("run -n 2 --bind shelf true"), "possible values");
}
