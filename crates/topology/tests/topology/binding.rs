//! Dealing CPUs out to ranks.

use proptest::prelude::*;
use tutti_mock_cuda::sysfs::Tree;
use tutti_topology::{Binding, IdSet, Topology};

use crate::sysfs::server;
use crate::{detect, ids};

fn bound(machine: &Topology, binding: Binding, ranks: usize) -> String {
    match machine.bind(&binding, ranks) {
        Ok(masks) => Vec::from_iter(masks.iter().map(IdSet::to_string)).join(" "),
        Err(error) => error.to_string(),
    }
}

#[test]
fn each_binding_puts_neighbours_together() {
    let machine = detect(server().path());
    let cases = [
        (Binding::Core, 3, "0,8 1,9 2,10"),
        (Binding::Thread, 3, "0 1 2"),
        (Binding::Thread, 10, "0 8 1 9 2 3 4 5 6 7"),
        (Binding::L3, 6, "0-1,8-9 0-1,8-9 2-3,10-11 2-3,10-11 4-5,12-13 6-7,14-15"),
        (Binding::Node, 2, "0-3,8-11 4-7,12-15"),
        (Binding::Package, 3, "0-3,8-11 0-3,8-11 4-7,12-15"),
        (Binding::Share, 1, "0-15"),
        (Binding::Share, 3, "0-1,8-9 2-3,10-11 4-7,12-15"),
        (Binding::Gpu(vec![machine.gpus[2].bus_id, machine.gpus[0].bus_id]), 3, "4-7,12-15 0-3,8-11 4-7,12-15"),
    ];
    for (binding, ranks, expected) in cases {
        assert_eq!(bound(&machine, binding.clone(), ranks), expected, "{binding:?}");
    }
}

#[test]
fn only_allowed_cpus_are_dealt_and_the_fastest_first() {
    let mut machine = detect(server().path());
    machine.allowed.cpus = ids("3-6,12");
    assert_eq!(bound(&machine, Binding::Node, 4), "3 4-6,12 4-6,12 4-6,12");
    machine.cores.iter_mut().for_each(|core| core.capacity = Some(if core.cpus.contains(6) { 1024 } else { 700 }));
    assert_eq!(bound(&machine, Binding::Core, 2), "3 6");
    machine.allowed.cpus = ids("4");
    let refusal = bound(&machine, Binding::Gpu(vec![machine.gpus[0].bus_id]), 1);
    assert_eq!(refusal, "GPU 0000:03:00.0 is beside CPUs 0-3,8-11, but this process may run only on 4");
}

#[test]
fn a_machine_that_shows_only_cpus_can_bind_to_those() {
    let tree = Tree::empty();
    tree.file("sys/devices/system/cpu/online", "0-3");
    let machine = detect(tree.path());
    assert_eq!([Binding::Core, Binding::Share].map(|binding| bound(&machine, binding, 2)), ["0 1", "0-1 2-3"]);
    assert!(bound(&machine, Binding::L3, 2).contains("shows no L3 cache"));
}

#[test]
fn no_binding_leaves_the_allowed_cpus_or_shares_a_core_needlessly() {
    let whole = detect(Tree::regular(3, 2, 3, 2).path());
    let config = ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(6), ..ProptestConfig::default() };
    proptest!(config, |(allowed in prop::collection::vec(0..36_u32, 1..40), ranks in 1..50_usize)| {
        let mut machine = whole.clone();
        machine.allowed.cpus = allowed.into();
        let Topology { allowed, .. } = &machine;
        for binding in [Binding::Share, Binding::Thread, Binding::Core, Binding::L3, Binding::Node, Binding::Package] {
            let masks = machine.bind(&binding, ranks).unwrap();
            prop_assert!(masks.len() == ranks && masks.iter().all(|mask| mask.is_within(&allowed.cpus)));
            if ranks <= machine.usable().cores && matches!(binding, Binding::Share | Binding::Thread | Binding::Core) {
                let users = |core: &IdSet| masks.iter().filter(|mask| mask.meets(core)).count();
                prop_assert!(machine.cores.iter().all(|core| users(&core.cpus) <= 1), "{binding:?}: {masks:?}");
            }
        }
    });
}
