//! A better network is not slower, and more bytes are not faster, on seeded random clusters.

use fastrand::Rng;
use tutti_sim::Operation::{Allgather, Allreduce, Alltoall, Broadcast, Reduce, ReduceScatter, SendRecv};
use tutti_sim::{Blueprint, Cluster, Gpu, Library, Network, Operation, Options, Prediction, Shape, Simulator};

fn one_of<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn blueprint(random: &mut Rng) -> Blueprint {
    let usual = Blueprint::of(one_of(random, &[Gpu::A100, Gpu::H100, Gpu::H100, Gpu::B200, Gpu::Gh200, Gpu::Gb200]));
    let gpus_per_node = usual.gpus_per_node.min(one_of(random, &[1, 2, 4, 8, 8, 8]));
    let networks =
        [Network::Infiniband, Network::Infiniband, Network::Roce, Network::Efa, Network::Slingshot, Network::Tcp];
    let nic_gbit = one_of(random, &[25.0, 100.0, 200.0, 400.0]);
    Blueprint {
        nodes: one_of(random, &[1, 2, 2, 3, 4, 5, 8, 12, 16, 24]).max(2 / gpus_per_node),
        gpus_per_node,
        nvlink_gbyte: usual.nvlink_gbyte / one_of(random, &[1.0, 1.0, 2.0]),
        network: one_of(random, &networks),
        nics_per_node: Some(gpus_per_node.min(one_of(random, &[1, 2, 4, 8, 8]))),
        nic_gbit,
        shape: one_of(random, &[Shape::Rail, Shape::Rail, Shape::FatTree]),
        leaf_ports: one_of(random, &[8, 64]),
        // Tutti's selector counts on 25 Gbit/s for each NIC.
        oversubscription: one_of(random, &[1.0, 1.0, 4.0_f64]).min(nic_gbit / 25.0),
        ..usual
    }
}

fn built(plan: Blueprint, library: Library) -> Cluster {
    let cluster = plan.build().unwrap();
    if library == Library::Tutti { cluster.with_separate_hosts().unwrap() } else { cluster }
}

/// The same cluster with one thing better, and what that is.
fn improvements(plan: &Blueprint, library: Library) -> Vec<(&'static str, Cluster)> {
    let same = || plan.clone();
    let mut plans = vec![
        ("faster NICs", Blueprint { nic_gbit: 2.0 * plan.nic_gbit, ..same() }),
        ("faster NVLinks", Blueprint { nvlink_gbyte: 2.0 * plan.nvlink_gbyte, ..same() }),
    ];
    // More NICs on a leaf would move hosts to other leaves.
    if plan.shape == Shape::Rail {
        plans.push(("more NICs", Blueprint { nics_per_node: Some(2 * plan.nics()), ..same() }));
    }
    if plan.oversubscription > 1.0 {
        plans.push(("more spines", Blueprint { oversubscription: 1.0, ..same() }));
    }
    let mut all: Vec<_> = plans.into_iter().map(|(what, plan)| (what, built(plan, library))).collect();
    if library == Library::Nccl {
        let mut reducing = built(same(), library);
        reducing.collnet = true;
        all.push(("CollNet", reducing));
    }
    all
}

fn curve(cluster: &Cluster, library: Library, operation: Operation, sizes: &[u64]) -> Vec<Prediction> {
    let simulator = Simulator::new(cluster, Options { library, ..Options::default() }).unwrap();
    simulator.everyone().predict_sizes(operation, sizes).unwrap()
}

/// The calls that take over `most` times as long as one that is harder, even by their rival's time.
fn violations(library: Library, most: f64) -> Vec<String> {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(150, |rounds| rounds.parse().unwrap());
    let mut found = Vec::new();
    for seed in 0..rounds {
        let random = &mut Rng::with_seed(seed);
        let plan = blueprint(random);
        let operations = [Allreduce, Allreduce, Allgather, ReduceScatter, Alltoall, Broadcast, Reduce, SendRecv];
        let operation = one_of(random, &operations);
        let first = one_of(random, &[1024, 1024, 1280, 1536]);
        let sizes: Vec<u64> = (0..23).map(|power| first << power).collect();
        let cluster = built(plan.clone(), library);
        let own = curve(&cluster, library, operation, &sizes);
        let mut check = |what: &str, easier: &Prediction, harder: &Prediction| {
            let ratio = easier.rival.as_ref().map_or(easier.time_us, |rival| rival.time_us) / harder.time_us;
            if ratio > most {
                let [easier, harder] = [easier, harder].map(|Prediction { bytes, time_us, choice, .. }| {
                    format!("{bytes} bytes in {time_us:.1} us by {} {}", choice.algorithm, choice.protocol.name())
                });
                found.push(format!("{ratio:.2}x with {what}: {operation} on {cluster}: {easier}, but {harder}"));
            }
        };
        for (at, easier) in own.iter().enumerate() {
            let harder = own[at..].iter().min_by(|one, other| one.time_us.total_cmp(&other.time_us)).unwrap();
            check("fewer bytes", easier, harder);
        }
        for (what, better) in improvements(&plan, library) {
            for (easier, harder) in curve(&better, library, operation, &sizes).iter().zip(&own) {
                check(what, easier, harder);
            }
        }
    }
    found
}

#[test]
fn tuttis_choice_is_no_slower_for_an_easier_call() {
    let found = violations(Library::Tutti, 1.05);
    assert!(found.is_empty(), "{} violations:\n{}", found.len(), found.join("\n"));
}

#[test]
fn nccls_choice_is_no_slower_for_an_easier_call_unless_a_rival_explains_it() {
    let found = violations(Library::Nccl, 1.3);
    assert!(found.is_empty(), "{} violations:\n{}", found.len(), found.join("\n"));
}
