//! Proves schedules whose transfers between hosts are compressed.

use tutti_plan::Collective::{self, *};
use tutti_plan::WireFormat::{self, Int8, Lossless, Plain};
use tutti_plan::{
    ALGORITHMS, Algorithm, Coding, Flaw, FlawKind, Machine, Placement, Proof, Query, Schedule, Strategy, Task,
    verify_schedules,
};

const COLLECTIVES: [Collective; 7] =
    [Allreduce, ReduceScatter, ReduceScatterv, Allgather, Allgatherv, Broadcast, Alltoall];

fn in_f32(format: WireFormat) -> Coding {
    Coding { format, element_bytes: 4, exponent_bits: 8 }
}

fn flat(algorithm: &Algorithm, collective: Collective, ranks: u32, format: WireFormat) -> Vec<Schedule> {
    let strategy = Strategy::Flat(algorithm.clone());
    (0..ranks)
        .map(|rank| strategy.compressed_schedule(&Task { collective, ranks, rank, root: 0 }, None, format))
        .collect()
}

fn in_int8(name: &str, collective: Collective, ranks: u32) -> Result<Proof, Flaw> {
    verify_schedules(collective, 0, &flat(&Algorithm::named(name).unwrap(), collective, ranks, Int8))
}

#[test]
fn an_algorithm_that_suits_int8_quantises_only_an_allreduce_twice() {
    for collective in COLLECTIVES {
        let suited = Vec::from_iter(ALGORITHMS.iter().filter(|algorithm| algorithm.suits_int8(collective)));
        assert!(!suited.is_empty(), "{collective}");
        for (algorithm, ranks) in suited.iter().flat_map(|it| [2, 3, 4, 5, 8, 17, 40].map(|ranks| (it, ranks))) {
            let proof = in_int8(algorithm.name(), collective, ranks);
            let proof = proof.unwrap_or_else(|flaw| panic!("{collective} by {algorithm} on {ranks}: {flaw}"));
            assert_eq!(proof.quantisations, if collective == Allreduce { 2 } else { 1 });
        }
    }
}

#[test]
fn what_is_chosen_for_int8_is_proved_and_quantises_only_between_hosts() {
    let placements: [&[u32]; 7] = [
        &[0, 1],
        &[0, 1, 2, 3, 4, 5],
        &[0, 0, 1, 1],
        &[0, 1, 1],
        &[0, 1, 0, 1, 2, 2, 2],
        &[0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3],
        &[4, 0, 0, 1, 2, 3, 3, 3, 5, 6, 7, 7],
    ];
    for (hosts, collective) in placements.into_iter().flat_map(|hosts| COLLECTIVES.map(|it| (hosts, it))) {
        let placement = Placement::new(&[hosts], 64, 1).unwrap();
        let ranks = placement.ranks();
        for (bytes, root) in [(64, 0), (1 << 16, 1), (1 << 28, ranks - 1)] {
            let root = if collective.has_root() { root } else { 0 };
            let query = Query { collective, ranks, bytes, widening: 1 };
            let strategy = placement.choose_for_int8(&query, in_f32(Int8)).unwrap();
            let unroll = |rank| {
                let task = Task { collective, ranks, rank, root };
                strategy.unroll(task, placement.layout(&strategy), Int8).unwrap()
            };
            let unrolled = Vec::from_iter((0..ranks).map(unroll));
            let schedules = Vec::from_iter(unrolled.iter().map(|it| it.schedule().clone()));
            let proof = verify_schedules(collective, root, &schedules);
            let proof = proof.unwrap_or_else(|flaw| panic!("{collective} by {strategy} on {hosts:?}: {flaw}"));
            assert_eq!(proof.quantisations, if collective == Allreduce { 2 } else { 1 });

            for (own, host) in unrolled.iter().zip(hosts) {
                for action in own.lanes().iter().flatten().flat_map(|turn| own.actions(turn)) {
                    for peer in action.sources().chain(action.destinations()).filter_map(|operand| operand.peer()) {
                        assert_eq!(action.wire() == Int8, hosts[peer as usize] != *host);
                    }
                }
            }
        }
    }
}

#[test]
fn a_ring_quantises_too_often_and_one_shot_gives_ranks_other_bits() {
    let flaw = in_int8("ring", ReduceScatter, 5).unwrap_err();
    assert_eq!(flaw.kind, FlawKind::Requantised);
    assert!(flaw.to_string().ends_with("leaves chunk 0 of the output quantised 4 times"), "{flaw}");
    assert_eq!(in_int8("one_shot", Allreduce, 3).unwrap_err().kind, FlawKind::Divergent);

    let task = Task { collective: Allreduce, ranks: 5, rank: 0, root: 0 };
    let refusal = Strategy::Flat(Algorithm::named("ring").unwrap()).unroll(task, None, Int8).err();
    assert_eq!(refusal.unwrap(), "ring cannot run allreduce in int8");
}

#[test]
fn an_owner_that_keeps_its_exact_result_is_a_flaw() {
    let mut schedules = flat(&Algorithm::named("two_shot").unwrap(), Allreduce, 3, Int8);
    schedules[1].lanes[0][1].steps[0].destinations.retain(|destination| destination.peer().is_some());
    assert_eq!(verify_schedules(Allreduce, 0, &schedules).unwrap_err().kind, FlawKind::Divergent);
}

#[test]
fn both_ends_of_a_link_must_have_one_format() {
    let mut schedules = flat(&Algorithm::direct(), Broadcast, 2, Lossless);
    schedules[1].lanes[0][0].steps[0].wire = Plain;
    let flaw = verify_schedules(Broadcast, 0, &schedules).unwrap_err();
    assert!(flaw.cause.starts_with("expects plain data") && flaw.cause.ends_with("sends lossless data"), "{flaw}");
}

#[test]
fn the_lossless_format_changes_no_proof() {
    for collective in Collective::ALL {
        for algorithm in ALGORITHMS.iter().filter(|algorithm| algorithm.supports(collective)) {
            let prove = |format| verify_schedules(collective, 0, &flat(algorithm, collective, 6, format)).unwrap();
            assert_eq!(prove(Lossless), prove(Plain));
        }
    }
}

#[test]
fn the_cost_model_counts_fewer_bytes_and_the_codecs_time() {
    let query = Query { collective: Allreduce, ranks: 4, bytes: 1 << 28, widening: 1 };
    let two_shot = Algorithm::named("two_shot").unwrap();
    let gain = |gbit: f64| {
        let machine = Machine { wire_rate: gbit / 8.0, ..Machine::network(1, 1, 1) };
        two_shot.cost(&query, &machine) / two_shot.cost(&query, &machine.compressing(in_f32(Int8)))
    };
    assert!((3.0..3.77).contains(&gain(1.0)));
    assert!(gain(400.0) < 1.0);
}
