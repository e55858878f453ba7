//! A short part of what the command runs.

use clap::ValueEnum;
use tutti_control_sim::{Bug, Scenario, run, start_up};

/// Later seeds with rare events: news that a cut hides, a commit whose messenger goes, and a root that ends early.
const RARE: [u64; 5] = [322_929, 673_706, 561_279, 821_053, 431_788];

#[test]
fn the_first_seeds_keep_every_promise() {
    for seed in (0..2000).chain(RARE) {
        if let Err(violation) = run(&Scenario::of_seed(seed), false, false) {
            panic!("seed {seed} {violation}");
        }
    }
}

#[test]
fn the_first_start_ups_keep_every_promise() {
    for seed in (0..2000).chain(RARE) {
        if let Err(violation) = start_up::run(&start_up::Scenario::of_seed(seed), false) {
            panic!("seed {seed} {violation}");
        }
    }
}

#[test]
fn no_rank_holds_a_socket_for_every_host_at_start_up() {
    let figures = start_up::run(&start_up::Scenario::faultless(8192), false).unwrap();
    assert!(figures.sockets < 64, "{figures:?}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..50 {
        let [first, second] = [(); 2].map(|()| run(&Scenario::of_seed(seed), true, false));
        assert_eq!(first, second);
    }
}

#[test]
fn the_checks_find_each_fault_of_a_driver() {
    for &bug in Bug::value_variants() {
        let is_found = (0..20_000).any(|seed| {
            let mut scenario = Scenario::of_seed(seed);
            scenario.bug = Some(bug);
            run(&scenario, false, false).is_err()
        });
        assert!(is_found, "{bug:?}");
    }
}

#[test]
fn no_ranks_work_grows_with_the_job() {
    let [small, large] = [512, 4096].map(|size| run(&Scenario::one_kill(size), true, false).unwrap());
    assert!(large.sockets <= small.sockets + 4 && large.messages <= 3 * small.messages, "{small:?} {large:?}");
}
