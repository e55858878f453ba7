//! The cost model: that its formulas describe the schedules, and that its choices make sense.

use tutti_plan::Collective::{self, *};
use tutti_plan::{ALGORITHMS, Algorithm, Form, Machine, Operand, Query, Task, cheapest_algorithm, verify};

fn sizes() -> impl Iterator<Item = u64> {
    [0].into_iter().chain((0..=40).map(|bits| 1 << bits))
}

fn supported() -> impl Iterator<Item = (&'static Algorithm, Collective)> {
    let able = |collective| {
        ALGORITHMS.iter().filter(move |each| each.supports(collective)).map(move |each| (each, collective))
    };
    Collective::ALL.into_iter().flat_map(able)
}

fn choice(collective: Collective, ranks: u32, cpus: u32, bytes: u64) -> &'static str {
    cheapest_algorithm(&Query { collective, ranks, bytes, widening: 1 }, &Machine::shared_memory(ranks, cpus)).name()
}

/// One CPU on which everything is free, so that a test can put a price on one thing.
fn free(ranks: u32) -> Machine {
    let (instant, real) = (f64::INFINITY, Machine::shared_memory(ranks, 1));
    Machine {
        send_ns: 0.0,
        receive_ns: 0.0,
        switch_ns: 0.0,
        write_rate: instant,
        read_rate: instant,
        local_rate: instant,
        rounding_rate: instant,
        ..real
    }
}

/// Messages, and bytes written to links, read from them, and folded or stored, over all ranks' schedules.
fn measure(algorithm: &Algorithm, &Query { collective, ranks, bytes, widening }: &Query) -> [f64; 4] {
    let mut totals = [0.0; 4];
    for rank in 0..ranks {
        let schedule = algorithm.schedule(&Task { collective, ranks, rank, root: 0 });
        for round in schedule.lanes.iter().flatten() {
            for step in &round.steps {
                let narrow = bytes as f64 * f64::from(step.span.len) / f64::from(schedule.chunks);
                let size = |at: &Operand| narrow * f64::from(if at.form() == Form::Partial { widening } else { 1 });
                let is_link = |operand: &&Operand| operand.peer().is_some();
                let folded = step.destinations.first().filter(|_| step.sources.len() > 1);
                let counts = [
                    step.destinations.iter().filter(is_link).count() as f64,
                    step.destinations.iter().find(is_link).map_or(0.0, size),
                    step.sources.iter().filter(is_link).map(size).sum(),
                    step.destinations.iter().find(|operand| !is_link(operand)).or(folded).map_or(0.0, size),
                ];
                totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count * f64::from(round.repeat));
            }
        }
    }
    totals
}

#[test]
fn formulas_match_the_schedules() {
    for (algorithm, collective) in supported() {
        for (ranks, widening) in [4, 7, 16, 24, 33].into_iter().flat_map(|ranks| [(ranks, 1), (ranks, 2)]) {
            let query = Query { collective, ranks, bytes: if collective == Barrier { 0 } else { 1 << 30 }, widening };
            let prices = [
                Machine { send_ns: 0.5, receive_ns: 0.5, ..free(ranks) },
                Machine { write_rate: 1.0, ..free(ranks) },
                Machine { read_rate: 1.0, ..free(ranks) },
                Machine { local_rate: 1.0, ..free(ranks) },
            ];
            let names = ["messages", "written", "read", "local"];
            for ((machine, real), name) in prices.iter().zip(measure(algorithm, &query)).zip(names) {
                let stated = algorithm.cost(&query, machine);
                assert!((stated - real).abs() <= real / 4.0, "{algorithm} {query:?}: {name} {stated}, not {real}");
            }
            // Where the ranks are not a power of two, a formula may count a round that no chain has to pass through.
            let stated = algorithm.cost(&query, &Machine { hop_ns: 1.0, crowding: 1.0, ..free(ranks) });
            let real = f64::from(verify(algorithm, collective, ranks, 0).unwrap().hops);
            assert!((real..=real + 1.0).contains(&stated), "{algorithm} {query:?}: {stated} hops, not {real}");
        }
    }
}

#[test]
fn two_ranks_exchange_directly() {
    for (rival, collective) in supported() {
        for (bytes, cpus, widening) in sizes().flat_map(|bytes| [(bytes, 1, 1), (bytes, 2, 1), (bytes, 2, 4)]) {
            let widening = if collective.reduces() && collective != Allreduce { widening } else { 1 };
            let (query, machine) = (Query { collective, ranks: 2, bytes, widening }, Machine::shared_memory(2, cpus));
            let chosen = cheapest_algorithm(&query, &machine);
            assert_eq!(chosen.name(), if collective == Alltoallv { "pairwise" } else { "one_shot" });
            assert!(chosen.cost(&query, &machine) <= rival.cost(&query, &machine) * 1.01, "{rival} {query:?}");
        }
    }
}

#[test]
fn two_ranks_share_the_rounding_of_a_long_allreduce_of_narrow_floats() {
    let chosen = |bytes, widening, machine| {
        cheapest_algorithm(&Query { collective: Allreduce, ranks: 2, bytes, widening }, &machine).name()
    };
    let (host, network) = (Machine::shared_memory(2, 2), Machine::network(1, 1, 1));
    for widening in [2, 4] {
        assert_eq!(chosen(1 << 10, widening, host), "one_shot");
        assert_eq!(chosen(64 << 10, widening, host), "two_shot");
        assert!(sizes().all(|bytes| chosen(bytes, widening, network) == "one_shot"));
    }
}

#[test]
fn costs_are_finite_grow_with_size_and_decide_the_choice() {
    for ranks in [1, 3, 4, 5, 16, 100, 1_000_000, u32::MAX] {
        for machine in [1, ranks].map(|cpus| Machine::shared_memory(ranks, cpus)) {
            for (algorithm, collective) in supported() {
                let mut smaller = 0.0;
                for query in sizes().map(|bytes| Query { collective, ranks, bytes, widening: 1 }) {
                    let cost = algorithm.cost(&query, &machine);
                    assert!(cost.is_finite() && cost >= smaller, "{algorithm} {query:?}");
                    let chosen = cheapest_algorithm(&query, &machine);
                    // The size of an alltoallv is not known, so its choice cannot go by cost.
                    assert!(chosen.cost(&query, &machine) <= cost || collective == Alltoallv, "{algorithm} {query:?}");
                    smaller = cost;
                }
            }
        }
    }
    let query = Query { collective: Barrier, ranks: 4, bytes: 0, widening: 1 };
    assert_eq!(Algorithm::named("ring").unwrap().cost(&query, &free(4)), f64::INFINITY);
}

#[test]
fn ties_go_to_the_earlier() {
    let query = Query { collective: Allreduce, ranks: 64, bytes: 1 << 20, widening: 1 };
    assert_eq!(cheapest_algorithm(&query, &free(64)), &ALGORITHMS[0]);
}

#[test]
fn short_messages_take_few_hops_and_long_ones_move_few_bytes() {
    let expected = [
        (Allreduce, 4, "one_shot", "two_shot"),
        (Allreduce, 64, "recursive_doubling", "two_shot"),
        (Broadcast, 1024, "knomial_tree", "one_shot"),
        (ReduceScatter, 64, "rabenseifner", "one_shot"),
        (Alltoall, 256, "bruck", "one_shot"),
        (Scan, 64, "recursive_doubling", "chain"),
        (Barrier, 3, "one_shot", "one_shot"),
        (Barrier, 256, "dissemination", "dissemination"),
    ];
    for (collective, ranks, short, long) in expected {
        let chosen = [256, 1 << 30].map(|bytes| choice(collective, ranks, ranks, bytes));
        assert_eq!(chosen, [short, long], "{collective} of {ranks}");
    }
}

#[test]
fn crowded_hosts_avoid_hops() {
    for collective in [Allreduce, Allgather, Alltoall, Barrier] {
        assert_ne!(choice(collective, 32, 32, 64), "one_shot");
        assert_eq!(choice(collective, 32, 2, 64), "one_shot");
    }
}

#[test]
fn wide_partial_results_cost_only_algorithms_that_keep_them() {
    let ratio = |name| {
        let cost = |widening| {
            let query = Query { collective: Allreduce, ranks: 8, bytes: 1 << 24, widening };
            Algorithm::named(name).unwrap().cost(&query, &Machine::shared_memory(8, 8))
        };
        cost(2) / cost(1)
    };
    assert_eq!(ratio("two_shot"), 1.0);
    assert!(ratio("ring") > 1.3);
}
