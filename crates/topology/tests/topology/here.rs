//! This machine: its description, and binding threads and memory on it.

use std::process::Command;

use tutti_topology::affinity::{self, Mask};
use tutti_topology::memory::{NodeMemory, node_at};
use tutti_topology::{IdSet, Source, Topology};

use crate::{ids, skip};

fn here() -> Topology {
    Source::new(None::<&str>, None::<&str>).detect().unwrap()
}

#[test]
fn this_machine_agrees_with_lstopo() {
    let lines = |what: &str| {
        let words = ["--restrict", "binding", "--physical", "--only", what];
        let output = Command::new("lstopo-no-graphics").args(words).output().ok()?;
        Some(Vec::from_iter(String::from_utf8(output.stdout).unwrap().lines().map(String::from)))
    };
    let Some(threads) = lines("pu") else { return skip("hwloc's lstopo is not installed") };
    let (machine, count) = (here(), |what| lines(what).unwrap().len());
    let cpus: IdSet = threads.iter().map(|line| line.strip_prefix("PU P#").unwrap().parse().unwrap()).collect();
    assert_eq!(machine.allowed.cpus, cpus);
    let usable = machine.usable();
    assert_eq!([usable.packages, usable.l3_caches, usable.cores], ["package", "l3cache", "core"].map(count));
    // hwloc invents a node where the kernel shows none.
    assert_eq!(usable.numa_nodes.max(1), count("numanode"));
    let known: Vec<_> = machine.pci.iter().map(|function| function.bus_id.to_string()).collect();
    let shown = lines("pcidev").unwrap();
    assert!(shown.iter().all(|line| known.iter().any(|id| id.ends_with(line.split(' ').nth(1).unwrap()))), "{shown:?}");
}

#[test]
fn binding_narrows_and_moves_but_never_widens_a_mask_from_outside() {
    let all = affinity::current();
    let Some([one, other]) = Vec::from_iter(all.iter()).first_chunk().map(|two| two.map(|cpu| IdSet::from(vec![cpu])))
    else {
        return skip("it needs two CPUs");
    };
    for cpus in [&one, &other, &all] {
        assert_eq!((affinity::narrow(cpus, "it").as_ref(), &affinity::current()), (Ok(cpus), cpus));
        assert_eq!(here().allowed.cpus, all);
    }
    Mask::new(&one).apply().unwrap();
    assert_eq!(affinity::narrow(&all, "it"), Ok(one.clone()));
    let refusal = affinity::narrow(&other, "the GPU").unwrap_err().to_string();
    assert!(refusal.contains(&format!("only on CPUs {one}, and the GPU has CPUs {other}")), "{refusal}");
    assert_eq!(affinity::current(), one);
    Mask::new(&all).apply().unwrap();
}

#[test]
fn memory_is_zeroed_and_on_its_node() {
    let machine = here();
    let Some(node) = machine.allowed.numa_nodes.iter().last() else { return skip("the kernel shows no nodes") };
    let mut memory = NodeMemory::new(&machine, node, 100_001).unwrap();
    assert!(memory.as_slice().len() == 100_001 && memory.as_slice().iter().all(|&byte| byte == 0));
    memory.as_mut_slice().fill(7);
    match node_at(&memory.as_slice()[100_000]) {
        Ok(found) => assert_eq!(found, node),
        Err(_) => return skip("this sandbox does not say where a page is"),
    }
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
    assert!(maps.contains(&format!("{:x} bind:{node} ", memory.as_ptr().addr())), "{maps}");
    assert_eq!(NodeMemory::new(&machine, node, 0).unwrap().as_slice(), [0; 0]);

    let refusal = |node, bytes| NodeMemory::new(&machine, node, bytes).unwrap_err().to_string();
    assert!(refusal(9999, 1).starts_with("there is no NUMA node 9999"));
    assert!(refusal(node, usize::MAX).contains("it has"));
}

/// Makes `mbind` fail in this thread as it does under Docker's default profile.
fn forbid_mbind() -> bool {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_mbind as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel reads a whole program, which affects only this thread.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_usize, 0_usize, 0_usize, 0_usize) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &raw const program) == 0
    }
}

#[test]
fn where_mbind_is_forbidden_pages_are_touched_from_the_nodes_cpus() {
    let mut machine = here();
    let Some(node) = machine.nodes_of(&machine.allowed.cpus).first() else { return skip("there are no nodes") };
    machine.numa_nodes.push(tutti_topology::NumaNode { id: 900, ..Default::default() });
    machine.allowed.numa_nodes = ids(&format!("{node},900"));
    let confined = move || {
        let before = affinity::current();
        let (memory, mut resident) = (NodeMemory::new(&machine, node, 1 << 20).unwrap(), [1; 256]);
        // SAFETY: there is a byte for each page, even of the smallest size.
        assert_eq!(unsafe { libc::mincore(memory.as_ptr().cast(), 1 << 20, resident.as_mut_ptr()) }, 0);
        assert_eq!((resident, affinity::current()), ([1; 256], before));
        assert!(NodeMemory::new(&machine, 900, 1).unwrap_err().to_string().contains("mbind: Operation not permitted"));
    };
    if !std::thread::spawn(|| forbid_mbind().then(confined).is_some()).join().unwrap() {
        skip("this kernel has no seccomp");
    }
}
