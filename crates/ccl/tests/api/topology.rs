//! The machine's GPUs and nodes, with the mock driver on a described machine.

use tutti_ccl::{ErrorKind, GpuName, GpuSite, Result, Settings, Topology};
use tutti_cuda::{Device, MemoryKind};
use tutti_mock_cuda::sysfs::{GPUS, Tree};
use tutti_test_support::skip;
use tutti_topology::affinity::{self, Mask};

/// Node 4 has the CPU `one` and GPUs 0 and 3, and node 8 has `other` and GPU 1. GPU 2 does not know its node.
fn machine([one, other]: [u32; 2]) -> Topology {
    tutti_mock_cuda::load();
    let tree = Tree::empty();
    tree.file("sys/devices/system/cpu/online", format!("{one},{other}"));
    for (node, cpus) in [(4, one.to_string()), (8, other.to_string()), (250, String::new())] {
        tree.file(&format!("sys/devices/system/node/node{node}/cpulist"), cpus);
    }
    GPUS.into_iter().zip([4, 8, -1, 4]).for_each(|(gpu, node)| tree.gpu(gpu, node));
    tree.gpu("0000:01:00.0", 8);
    tree.file(&format!("proc/driver/nvidia/gpus/{}/numa_status", GPUS[3]), "Node: 250");
    Topology::from_settings(Settings::default().set("sysroot", tree.path().display()).unwrap()).unwrap()
}

fn names(gpus: Result<Vec<GpuSite>>) -> Vec<String> {
    gpus.unwrap().iter().map(GpuSite::bus_id).collect()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, text: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

#[test]
fn a_gpu_is_found_by_any_name_and_what_is_unknown_stays_so() {
    let machine = machine([0, 1]);
    let facts = |gpu: Result<GpuSite>| gpu.map(|gpu| (gpu.bus_id(), gpu.numa_node(), gpu.memory_node())).unwrap();
    assert_eq!(facts(machine.gpu(3)), (GPUS[3].into(), Some(4), Some(250)));
    assert_eq!(facts(machine.gpu("0000BEEF:A2:00.0")), (GPUS[2].into(), None, None));
    assert_eq!(machine.gpu(GpuName::Current).unwrap().bus_id(), GPUS[0]);
    let entered = Device::new(1).unwrap().enter().unwrap();
    assert_eq!(machine.gpu(GpuName::Current).unwrap().cpus().unwrap(), [1]);
    drop(entered);

    assert_eq!(
        (machine.numa_nodes(), machine.cpus(), machine.cpus_on(8).unwrap()),
        (vec![4, 8, 250], vec![0, 1], vec![1])
    );
    assert_eq!(names(machine.gpus_on(8)), ["0000:01:00.0", GPUS[1]]);
    assert_eq!(names(machine.visible_gpus()), GPUS);
    let ordinals = Vec::from_iter(machine.gpus().iter().map(|gpu| gpu.ordinal().unwrap()));
    assert_eq!(ordinals, [None, Some(0), Some(1), Some(2), Some(3)]);

    assert_refused(machine.gpu(2).unwrap().cpus(), ErrorKind::System, "does not say which NUMA node");
    let bus_id = machine.gpu(2).unwrap().bus_id();
    assert_eq!(machine.gpu(&bus_id).unwrap().ordinal().unwrap(), Some(2));
    assert_refused(machine.gpu(4), ErrorKind::InvalidArgument, "there is no GPU 4: this process sees 4");
    assert_refused(machine.gpu("0000:02:00.0"), ErrorKind::InvalidArgument, "this machine has 0000:01:00.0, beef");
    assert_refused(machine.gpu("first"), ErrorKind::InvalidArgument, "is not a PCI bus id");
    assert_refused(machine.gpus_on(0), ErrorKind::InvalidArgument, "there is no NUMA node 0; this machine has 4,8,250");
    let mut settings = Settings::default();
    assert_refused(
        Topology::from_settings(settings.set("topology_file", "/none").unwrap()),
        ErrorKind::Setting,
        "/none",
    );
}

#[test]
fn a_thread_moves_between_gpus_but_stays_within_a_mask_from_outside() {
    let Some(&[one, other]) = Vec::from_iter(affinity::current().iter()).first_chunk() else {
        return skip("it needs two CPUs");
    };
    let machine = machine([one, other]);
    let (bind, mask) = (
        |gpu| machine.gpu(GpuName::Ordinal(gpu)).unwrap().bind_thread(),
        || Vec::from_iter(affinity::current().iter()),
    );
    assert_eq!((bind(0).unwrap(), mask()), (vec![one], vec![one]));
    assert_eq!((bind(1).unwrap(), mask()), (vec![other], vec![other]));
    Mask::new(&vec![one].into()).apply().unwrap();
    assert_refused(bind(1), ErrorKind::System, "it stays where it was put");
    assert_eq!(mask(), [one]);
}

#[test]
fn memory_on_a_node_is_registered_until_it_is_dropped() {
    let _turn = tutti_mock_cuda::take_turn();
    tutti_mock_cuda::load();
    let machine = Topology::from_settings(&Settings::default()).unwrap();
    assert_eq!(machine.architecture(), Some(std::env::consts::ARCH));
    let Some(node) = machine.numa_nodes().into_iter().find(|&node| !machine.cpus_on(node).unwrap().is_empty()) else {
        return skip("the kernel shows no nodes");
    };
    let mut memory = machine.allocate(node, 10_000).unwrap();
    assert_eq!(*memory, [0; 10_000]);
    memory.fill(1);
    let (gpu, address) = (machine.gpu(1).unwrap(), memory.as_ptr());
    let is_pinned = || MemoryKind::of(address).unwrap() == MemoryKind::Pinned;
    assert!(!is_pinned());
    (0..2).for_each(|_| gpu.register(&mut memory).unwrap());
    assert!(is_pinned() && *memory == [1; 10_000]);
    drop(memory);
    assert!(!is_pinned());
    assert_refused(machine.allocate(1023, 1), ErrorKind::InvalidArgument, "there is no NUMA node 1023");
}
