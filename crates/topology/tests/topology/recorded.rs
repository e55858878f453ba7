//! Real machines: hwloc's copies of their sysfs, and the files that clouds and NCCL have written.

use std::path::PathBuf;
use std::process::Command;

use tutti_mock_cuda::sysfs::Tree;
use tutti_topology::{Counts, Topology};

use crate::{detect, ids, skip, source, to_gpus, to_nics};

fn data(name: &str) -> Option<PathBuf> {
    let root = std::env::var_os("TUTTI_REFERENCE_DATA").map(PathBuf::from);
    root.is_none().then(|| skip("TUTTI_REFERENCE_DATA is not set"));
    Some(root?.join("topologies").join(name))
}

/// Checks the usable packages, nodes, L3 caches, cores and threads, and returns the machine and its kind.
fn unpacked(name: &str, [packages, numa_nodes, l3_caches, cores, threads]: [usize; 5]) -> Option<(Topology, String)> {
    let (archive, tree) = (data(&format!("hwloc/{name}.tar.bz2"))?, Tree::empty());
    let tar =
        Command::new("tar").arg("--strip-components=1").arg("-xjf").arg(archive).current_dir(tree.path()).status();
    assert!(tar.unwrap().success());
    let machine = detect(tree.path());
    assert_eq!(machine.usable(), Counts { packages, numa_nodes, l3_caches, cores, threads }, "{name}");
    assert_eq!(serde_json::from_value::<Topology>(machine.to_json()).unwrap(), machine);
    Some((machine, source(tree.path()).kind()))
}

#[test]
fn gpu_memory_is_a_node_without_cpus() {
    let Some((machine, kind)) = unpacked("nvidiagpunumanodes", [2, 2, 4, 8, 32]) else { return };
    assert_eq!(kind, "ppc64-power9-32cpus-8nodes");
    let nodes = Vec::from_iter(machine.numa_nodes.iter().map(|node| format!("{}:{}", node.id, node.cpus)));
    assert_eq!(nodes.join(" "), "0:0-15 8:88-103 250:none 251:none 252:none 253:none 254:none 255:none");
    assert_eq!(Vec::from_iter(machine.gpus.iter().map(|gpu| gpu.numa_node.unwrap())), [0, 0, 0, 8, 8, 8]);
    assert_eq!(ids("250-255"), machine.gpus.iter().map(|gpu| gpu.memory_node.unwrap()).collect());
    assert_eq!(machine.gpus[0].memory_node, Some(255));
    assert_eq!(machine.numa_nodes[1].distances.as_deref(), Some(&[40, 10, 80, 80, 80, 80, 80, 80][..]));
    assert_eq!(machine.caches[0].line_bytes, Some(128));
}

#[test]
fn arm_machines_have_their_counts() {
    let Some((kunpeng, kind)) = unpacked("128arm-2pa2n8cluster4co", [2, 4, 4, 128, 128]) else { return };
    assert_eq!(kind, "aarch64-implementer-0x48-part-0xd01-128cpus-4nodes");
    assert_eq!((kunpeng.packages[0].id, &kunpeng.numa_nodes[3].cpus), (Some(36), &ids("96-127")));
    assert_eq!(kunpeng.l3_caches().next().unwrap().line_bytes, Some(128));
    let (spark, _) = unpacked("nvidia-dgx-gb10", [1, 1, 2, 20, 20]).unwrap();
    assert_eq!([0, 19].map(|at| spark.cores[at].capacity), [Some(718), Some(1024)]);
}

#[test]
fn ids_may_have_gaps_and_need_not_start_at_zero() {
    let Some((sparse, _)) = unpacked("48amd64-4pa2n6c-sparse", [4, 8, 8, 48, 48]) else { return };
    assert_eq!(ids("0-2,33-34,45,72-73"), sparse.numa_nodes.iter().map(|node| node.id).collect());
    let (offline, _) = unpacked("offline-cpu0-node0", [2, 1, 2, 17, 17]).unwrap();
    let [node] = &offline.numa_nodes[..] else { panic!() };
    assert_eq!((node.id, &node.cpus, &offline.cpus), (1, &ids("5,7,9,11,13,15,17,19"), &ids("4-20")));
    unpacked("20em64t-hybrid-1p6c2t+2ca4co1t", [1, 1, 1, 14, 20]);
}

#[test]
fn cpusets_of_every_version_are_honoured() {
    let Some((old, _)) = unpacked("16amd64-8n2c-cpusets", [7, 4, 0, 10, 10]) else { return };
    assert_eq!((&old.allowed.cpus, &old.allowed.numa_nodes), (&ids("0-3,5-6,12-15"), &ids("1-4")));
    assert_eq!((old.counts().numa_nodes, old.counts().threads), (8, 15));
    let (new, _) = unpacked("32amd64-4s2n4c-cgroup2", [3, 6, 6, 6, 6]).unwrap();
    assert_eq!((&new.allowed.cpus, new.cpus.len()), (&ids("0-5"), 32));
}

#[test]
fn pci_devices_that_do_not_know_their_node_stay_unknown() {
    let ports = |machine: &Topology| {
        let names = machine.nics.iter().map(|nic| Vec::from_iter(nic.ports.iter().map(|port| &*port.name)).join("+"));
        Vec::from_iter(names.zip(&machine.nics).map(|(names, nic)| format!("{names}@{:?}", nic.numa_node))).join(" ")
    };
    let Some((machine, _)) = unpacked("40intel64-2g2n4c+pcilocality", [4, 4, 4, 40, 40]) else { return };
    assert_eq!((machine.pci.len(), machine.pci.iter().filter(|it| it.numa_node.is_none()).count()), (37, 36));
    assert_eq!(ports(&machine), "eth0@None eth1@None eth2@None eth3@None qib0+ib0@Some(2)");
    assert_eq!(machine.gpus, [], "the management controller's display is no GPU");

    let (machine, _) = unpacked("32em64t-2n8c+dax+nvme+mic+dimms", [2, 2, 2, 16, 16]).unwrap();
    assert_eq!((machine.pci.len(), machine.gpus.len()), (137, 0));
    assert_eq!(ports(&machine), "eth0@Some(0) eth1@Some(0) mlx4_0+ib0@Some(1)");
    assert_eq!(machine.nics[2].mbit(), Some(56_000));
}

fn file(name: &str) -> Option<Topology> {
    Some(Topology::from_nccl_xml(&data(&format!("nccl/{name}.xml"))?).unwrap())
}

#[test]
fn nccl_files_have_their_counts() {
    // Nodes, functions, those of class 3 and of class 2, GPUs, their links, and ports.
    let files = [
        ("aws-p4d", [2, 16, 8, 4, 8, 0, 0]),
        ("aws-p5", [2, 40, 0, 0, 0, 0, 0]),
        ("aws-g5", [2, 9, 0, 0, 0, 0, 0]),
        ("azure-ndv4", [4, 20, 8, 8, 8, 0, 0]),
        ("azure-ndv5", [2, 24, 8, 8, 8, 0, 0]),
        ("azure-ncv4", [4, 4, 4, 0, 4, 4, 1]),
        ("oci-h100", [2, 40, 8, 8, 8, 32, 16]),
        ("oci-a100", [4, 20, 8, 8, 8, 0, 0]),
        ("b200-vm", [2, 11, 8, 0, 8, 8, 13]),
        ("pcie-workstation", [2, 11, 8, 1, 8, 0, 1]),
        ("rccl-8p-940", [2, 40, 0, 8, 8, 56, 8]),
        ("rccl-8p-rome-4nics", [4, 32, 8, 4, 8, 24, 4]),
    ];
    for (name, expected) in files {
        let Some(Topology { numa_nodes, pci, gpus, nics, .. }) = file(name) else { return };
        let of_class = |class| pci.iter().filter(|it| it.class.is_some_and(|own| own >> 16 == class)).count();
        let (links, ports) =
            (gpus.iter().map(|gpu| gpu.links.len()).sum(), nics.iter().map(|nic| nic.ports.len()).sum());
        assert_eq!(
            [numa_nodes.len(), pci.len(), of_class(3), of_class(2), gpus.len(), links, ports],
            expected,
            "{name}"
        );
    }
}

#[test]
fn nccl_files_give_nccls_paths() {
    let Some(p4d) = file("aws-p4d") else { return };
    assert_eq!((to_nics(&p4d, 2), &p4d.numa_nodes[0].cpus), ("PHB PIX SYS SYS".into(), &ids("0-23,48-71")));
    let h100 = file("oci-h100").unwrap();
    assert_eq!(to_nics(&h100, 0), "PXB PHB PHB PHB SYS SYS SYS SYS");
    assert_eq!(to_gpus(&h100, 0), "LOC NVL NVL NVL NVL NVL NVL NVL");
    assert_eq!((h100.nics[0].mbit(), h100.gpus[0].links.iter().map(|link| link.count).sum()), (Some(360_000), 18));
    assert_eq!(to_gpus(&file("pcie-workstation").unwrap(), 1), "PIX LOC PIX PIX SYS SYS SYS SYS");
    assert_eq!(to_gpus(&file("azure-ncv4").unwrap(), 0), "LOC SYS SYS SYS");
    assert_eq!(to_gpus(&file("rccl-8p-940").unwrap(), 0), "LOC XGMI XGMI XGMI XGMI XGMI XGMI XGMI");
    assert_eq!(file("oci-a100").unwrap().gpus[0].numa_node, Some(3));
}
