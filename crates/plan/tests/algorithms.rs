//! Proves every algorithm on every collective that it supports.

use std::time::{Duration, Instant};

use tutti_plan::{ALGORITHMS, Algorithm, Collective, FlawKind, Proof, Schedule, Task, verify};

/// The algorithms whose schedules must stay small however many ranks there are.
const SCALABLE: [&str; 10] = [
    "ring",
    "recursive_doubling",
    "rabenseifner",
    "double_binary_tree",
    "knomial_tree",
    "chain",
    "bruck",
    "pairwise",
    "dissemination",
    "ordered_chain",
];

fn named(name: &str) -> Algorithm {
    Algorithm::named(name).unwrap()
}

fn supported(algorithm: &Algorithm) -> impl Iterator<Item = Collective> {
    Collective::ALL.into_iter().filter(|&collective| algorithm.supports(collective))
}

fn prove(algorithm: &Algorithm, collective: Collective, ranks: u32, root: u32) -> Proof {
    let instance = format!("{algorithm} {collective} of {ranks} ranks, root {root}");
    let proof = verify(algorithm, collective, ranks, root).unwrap_or_else(|flaw| panic!("{instance}: {flaw}"));
    let declared = algorithm.schedule(&Task { collective, ranks, rank: 0, root }).scratch;
    assert_eq!(proof.scratch, declared, "{instance} shrinks its tiles for scratch that it does not use");
    let claims_order = algorithm.keeps_rank_order(collective);
    assert!(proof.is_in_rank_order || !claims_order, "{instance} is not in rank order");
    assert!(
        claims_order || !proof.is_in_rank_order || ranks < 10 || root == ranks - 1,
        "{instance} could claim the order"
    );
    proof
}

fn prove_for(algorithm: &Algorithm, collective: Collective, ranks: u32) {
    let roots = match ranks {
        _ if !collective.has_root() => vec![0],
        ..=8 => (0..ranks).collect(),
        9..=33 => vec![0, 1, ranks / 2, ranks - 1],
        _ => vec![ranks / 3],
    };
    for root in roots {
        prove(algorithm, collective, ranks, root);
    }
}

fn prove_all(counts: impl Iterator<Item = u32>) {
    for ranks in counts {
        for algorithm in ALGORITHMS {
            supported(algorithm).for_each(|collective| prove_for(algorithm, collective, ranks));
        }
    }
}

#[test]
fn right_for_up_to_33_ranks() {
    prove_all(1..=33);
}

#[test]
fn right_for_hundreds_of_ranks() {
    prove_all([64, 100, 257].into_iter());
}

#[test]
fn right_for_over_a_thousand_ranks_where_steps_are_few() {
    for algorithm in
        SCALABLE.map(named).into_iter().filter(|algorithm| !["ring", "pairwise"].contains(&algorithm.name()))
    {
        supported(&algorithm).filter(|kind| !kind.has_counts()).for_each(|kind| prove_for(&algorithm, kind, 1031));
    }
    for name in ["double_binary_tree", "knomial_tree", "recursive_doubling"] {
        prove_for(&named(name), Collective::Allreduce, 10_000);
    }
}

#[test]
fn proofs_show_the_textbook_counts() {
    use Collective::{Allgather, Allreduce, Barrier, Broadcast};
    let expected = [
        ("one_shot", Allreduce, 16 * 15, 1),
        ("two_shot", Allreduce, 2 * 16 * 15, 2),
        ("ring", Allreduce, 2 * 16 * 15, 30),
        ("recursive_doubling", Allreduce, 16 * 4, 4),
        ("rabenseifner", Allreduce, 2 * 16 * 4, 8),
        ("double_binary_tree", Allreduce, 4 * 15, 8),
        ("knomial_tree", Broadcast, 15, 2),
        ("chain", Broadcast, 15, 15),
        ("bruck", Allgather, 16 * 4, 4),
        ("dissemination", Barrier, 16 * 4, 4),
    ];
    for (name, collective, transfers, hops) in expected {
        let proof = prove(&named(name), collective, 16, 0);
        let roundings = u32::from(collective == Allreduce);
        assert_eq!((proof.transfers, proof.hops, proof.roundings), (transfers, hops, roundings), "{name}");
    }
}

fn operands(schedule: &Schedule) -> usize {
    let steps = schedule.lanes.iter().flatten().flat_map(|round| &round.steps);
    steps.map(|step| step.sources.len() + step.destinations.len()).sum()
}

#[test]
fn schedules_for_a_million_ranks_are_small_and_quick() {
    let (ranks, started) = (1_000_000, Instant::now());
    for algorithm in SCALABLE.map(named) {
        let limit = if ["ring", "pairwise", "chain"].contains(&algorithm.name()) { 20 } else { 200 };
        for collective in supported(&algorithm) {
            for rank in (0..ranks).step_by(1009).chain([7, 524_288, ranks - 1]) {
                let size = operands(&algorithm.schedule(&Task { collective, ranks, rank, root: 7 }));
                assert!(size <= limit, "{algorithm} {collective} has {size} operands on rank {rank}");
            }
        }
    }
    // These take a fraction of a second; with any work for each rank they would take minutes.
    assert!(started.elapsed() < Duration::from_secs(20));
}

#[test]
fn no_rank_has_children_in_both_binary_trees() {
    for ranks in 2..70 {
        for rank in 0..ranks {
            let task = Task { collective: Collective::Allreduce, ranks, rank, root: 0 };
            let schedule = named("double_binary_tree").schedule(&task);
            let folds = schedule.lanes.iter().filter(|lane| lane[0].steps[0].sources.len() > 1).count();
            assert!(folds <= 1, "rank {rank} of {ranks}");
        }
    }
}

#[test]
fn names_are_found_however_they_are_spelt() {
    for algorithm in ALGORITHMS {
        assert_eq!(named(&algorithm.to_string().to_uppercase().replace('_', "-")), *algorithm);
    }
    for collective in Collective::ALL {
        assert_eq!(Collective::named(collective.name()), Some(collective));
    }
    assert_eq!(Collective::named("AllReduce"), Collective::named("all_reduce"));
    assert_eq!(Collective::named("Reduce-Scatter-V"), Some(Collective::ReduceScatterv));
    assert_eq!((Algorithm::named("rings"), Collective::named("")), (None, None));
}

#[test]
fn impossible_requests_are_refused() {
    let refusal = |collective, ranks, root| {
        let flaw = verify(&named("chain"), collective, ranks, root).unwrap_err();
        assert_eq!(flaw.kind, FlawKind::Request);
        flaw.to_string()
    };
    assert_eq!(refusal(Collective::Alltoall, 4, 0), "chain cannot compute alltoall");
    assert_eq!(refusal(Collective::Reduce, 0, 0), "there must be at least one rank");
    assert_eq!(refusal(Collective::Reduce, 4, 4), "root 4 is not in 0..4");
}
