//! Proves hierarchical schedules, and checks what they send between hosts.

use std::collections::BTreeSet;

use tutti_plan::Collective::{self, *};
use tutti_plan::{
    ALGORITHMS, Algorithm, Cluster, Constraints, FlawKind, Form, Hierarchy, Layout, Operand, Query, Schedule, Shape,
    Stage, Strategy, Task, verify_schedules,
};

fn hosts_of(sizes: &[u32]) -> Vec<u32> {
    sizes.iter().zip(0..).flat_map(|(&size, host)| vec![host; size as usize]).collect()
}

fn cluster(hosts: &[u32]) -> Cluster {
    Cluster { layout: Layout::new(&[hosts]).unwrap(), cpus: 64, rails: 1 }
}

fn schedules(strategy: &Strategy, layout: &Layout, collective: Collective, root: u32) -> Vec<Schedule> {
    let ranks = layout.ranks();
    (0..ranks).map(|rank| strategy.schedule(&Task { collective, ranks, rank, root }, Some(layout))).collect()
}

fn chosen(cluster: &Cluster, collective: Collective, bytes: u64) -> Strategy {
    cluster.choose(&Query { collective, ranks: cluster.layout.ranks(), bytes, widening: 1 }, &Constraints::default())
}

/// Proves every pair of an algorithm between hosts and one within them, and so every algorithm of every stage.
fn prove_all(levels: &[&[u32]]) {
    let layout = Layout::new(levels).unwrap();
    let ranks = layout.ranks();
    let mut proved = BTreeSet::new();
    for collective in Collective::ALL {
        let pairs = (0..ALGORITHMS.len()).flat_map(|top| (0..ALGORITHMS.len()).map(move |inner| (top, inner)));
        for (&shape, (top, inner)) in
            Shape::of(collective).iter().flat_map(|it| std::iter::repeat(it).zip(pairs.clone()))
        {
            let pick = |stage: &Stage| {
                let able: Vec<_> = stage.algorithms().collect();
                able[if stage.level == 0 { top } else { inner + stage.level } % able.len()].clone()
            };
            let Some(hierarchy) = Hierarchy::new(collective, &layout, shape, pick) else { continue };
            if !proved.insert(format!("{collective} {hierarchy}")) {
                continue;
            }
            let strategy = Strategy::Layered(hierarchy);
            let step = if !collective.has_root() {
                ranks
            } else if ranks <= 7 {
                1
            } else {
                ranks / 3
            };
            for root in (0..ranks).rev().step_by(step as usize).map(|root| root * u32::from(collective.has_root())) {
                let instance = || format!("{collective} by {strategy:#} on {levels:?}, root {root}");
                let proof = verify_schedules(collective, root, &schedules(&strategy, &layout, collective, root));
                let roundings = proof.unwrap_or_else(|flaw| panic!("{}: {flaw}", instance())).roundings as usize;
                let allowed = if collective.reduces() { 1..=layout.depth() } else { 0..=0 };
                assert!(allowed.contains(&roundings), "{} rounds {roundings} times", instance());
            }
        }
    }
    assert!(proved.len() > 100, "only {} hierarchies on {levels:?}", proved.len());
}

#[test]
fn right_on_even_hosts() {
    for sizes in [&[2, 2][..], &[3; 3], &[2; 6], &[7; 2], &[4; 4]] {
        prove_all(&[&hosts_of(sizes)]);
    }
}

#[test]
fn right_on_uneven_hosts() {
    for sizes in [&[2, 2, 3][..], &[1, 4], &[4, 1], &[7, 2, 3], &[1, 2, 1, 3, 1, 1, 2], &[3, 13]] {
        prove_all(&[&hosts_of(sizes)]);
    }
}

#[test]
fn right_on_scattered_hosts() {
    for hosts in [&[0, 1, 0, 1][..], &[5, 9, 9, 5, 2, 9, 2], &[0, 0, 1, 1, 2, 0, 0, 1, 2, 2, 2, 1, 3, 3]] {
        prove_all(&[hosts]);
    }
}

#[test]
fn right_on_three_levels_and_more() {
    let by = |size: u32, ranks: u32| (0..ranks).map(|rank| rank / size).collect::<Vec<_>>();
    prove_all(&[&by(4, 12), &by(2, 12)]);
    prove_all(&[&hosts_of(&[5, 7, 4]), &[0, 0, 1, 1, 1, 0, 1, 2, 0, 1, 2, 2, 1, 1, 0, 0]]);
    prove_all(&[&[0, 1, 1, 0, 2, 1, 1, 0, 0, 1], &[0, 0, 0, 1, 0, 1, 2, 1, 0, 2]]);
    // One host, and more stages than lanes.
    prove_all(&[&[0; 17], &by(9, 17), &by(4, 17), &by(2, 17)]);
    prove_all(&[&by(16, 19), &by(8, 19), &by(4, 19), &by(2, 19)]);
}

/// Calls `visit` with the sender, receiver, lane, chunks and form of every transfer between hosts.
fn crossings(schedules: &[Schedule], hosts: &[u32], mut visit: impl FnMut(usize, usize, usize, u32, Form)) {
    for (rank, schedule) in schedules.iter().enumerate() {
        for (lane, round) in schedule.lanes.iter().enumerate().flat_map(|(at, lane)| std::iter::repeat(at).zip(lane)) {
            for (step, turn) in round.steps.iter().flat_map(|step| std::iter::repeat(step).zip(0..round.repeat)) {
                for &destination in &step.destinations {
                    let Operand::Peer(peer, form) = destination else { continue };
                    let peer = step.peer(peer, turn, hosts.len() as u32) as usize;
                    if hosts[peer] != hosts[rank] {
                        visit(rank, peer, lane, step.span.len, form);
                    }
                }
            }
        }
    }
}

/// The chunks that each host sends in a large call, and the chunks of a buffer.
fn traffic(hosts: &[u32], collective: Collective) -> (Vec<u32>, u32) {
    let cluster = cluster(hosts);
    let all = schedules(&chosen(&cluster, collective, 16 << 20), &cluster.layout, collective, 0);
    let mut sent = vec![0; *hosts.iter().max().unwrap() as usize + 1];
    crossings(&all, hosts, |from, _, _, chunks, _| sent[hosts[from] as usize] += chunks);
    (sent, all[0].chunks)
}

#[test]
fn large_calls_send_no_more_between_hosts_than_they_must() {
    let even = [(2, 2), (3, 4), (5, 2), (6, 8), (12, 2), (32, 4)].map(|(hosts, each)| hosts_of(&vec![each; hosts]));
    for hosts in even.into_iter().chain([hosts_of(&[2, 2, 3]), hosts_of(&[1, 4]), vec![0, 1, 0, 1], vec![0, 1, 2]]) {
        let (sent, chunks) = traffic(&hosts, Allreduce);
        let count = sent.len() as u32;
        assert!(sent.iter().all(|sent| sent * count == 2 * (count - 1) * chunks), "{sent:?}/{chunks} on {hosts:?}");
        for collective in [Allgather, ReduceScatter, Broadcast] {
            let (sent, chunks) = traffic(&hosts, collective);
            assert_eq!(sent.iter().sum::<u32>(), (count - 1) * chunks, "{collective} on {hosts:?}");
        }
        let remote = |host: &u32| hosts.iter().filter(|&other| other != host).count() as u32;
        assert_eq!(traffic(&hosts, Alltoall).0.iter().sum::<u32>(), hosts.iter().map(remote).sum(), "{hosts:?}");
    }
}

#[test]
fn narrow_floats_cross_between_few_hosts_narrow() {
    let hosts = hosts_of(&[2, 2, 3]);
    let cluster = cluster(&hosts);
    let query = Query { collective: Allreduce, ranks: 7, bytes: 16 << 20, widening: 2 };
    let all = schedules(&cluster.choose(&query, &Constraints::default()), &cluster.layout, Allreduce, 0);
    let mut forms = BTreeSet::new();
    crossings(&all, &hosts, |_, _, _, _, form| _ = forms.insert(form));
    assert_eq!(forms, [Form::Rounded, Form::Final].into());
    assert_eq!(verify_schedules(Allreduce, 0, &all).unwrap().roundings, 2);
}

#[test]
fn a_rank_among_32_hosts_needs_few_sockets() {
    for (hosts, cpus) in [(hosts_of(&[4; 32]), 64), (hosts_of(&[4; 32]), 1), ((0..128).map(|at| at % 32).collect(), 2)]
    {
        let cluster = Cluster { cpus, ..cluster(&hosts) };
        let mut calls = vec![(Barrier, 0, 0)];
        calls.extend((2..34).flat_map(|shift| [2 << shift, 3 << shift]).map(|bytes| (Allreduce, bytes, 0)));
        for bytes in [8, 128, 1 << 10, 8 << 10] {
            calls.extend([(Allgather, bytes * 16, 0), (Broadcast, bytes, 0), (Broadcast, bytes, bytes as u32 % 127)]);
        }
        let mut links = vec![BTreeSet::new(); hosts.len()];
        for (collective, bytes, root) in calls {
            let all = schedules(&chosen(&cluster, collective, bytes), &cluster.layout, collective, root);
            crossings(&all, &hosts, |from, to, lane, _, _| {
                links[from].insert((to, lane));
                links[to].insert((from, lane));
            });
        }
        let most = links.iter().map(BTreeSet::len).max().unwrap();
        assert!(most <= 28, "a rank has {most} links to other hosts");
    }
}

#[test]
fn cost_decides_the_shape() {
    let name = |hosts: &[u32], collective, bytes| chosen(&cluster(hosts), collective, bytes).to_string();
    assert_eq!(name(&[0, 0, 1, 1], Allreduce, 8), "leaders(one_shot,one_shot,one_shot)");
    assert_eq!(name(&[0, 0, 1, 1], Allreduce, 16 << 20), "columns(one_shot,one_shot,one_shot)");
    assert_eq!(name(&[0, 1], Allreduce, 16 << 20), "one_shot");
    assert_eq!(name(&[0, 0, 1, 1], Alltoallv, 0), "pairwise");
    // Every prefix has to cross, so there is nothing to gain.
    assert_eq!(name(&[0, 1, 0, 1], Scan, 16 << 20), "chain");
}

#[test]
fn wishes_are_granted() {
    let cluster = cluster(&hosts_of(&[3, 3, 4]));
    for (collective, algorithm) in Collective::ALL.into_iter().flat_map(|it| std::iter::repeat(it).zip(ALGORITHMS)) {
        for level in (0..2).filter(|&level| collective != Alltoallv && algorithm.serves(collective, level)) {
            let mut levels = [None; 2];
            levels[level] = Some(algorithm);
            let query = Query { collective, ranks: 10, bytes: 1000, widening: 1 };
            let Strategy::Layered(found) =
                cluster.choose(&query, &Constraints { flat: false, levels: &levels.map(Option::<&_>::cloned) })
            else {
                panic!("{collective} is flat");
            };
            assert!(
                found.stages().iter().any(|it| (it.0.level, &it.1) == (level, algorithm)),
                "{algorithm}: {found:#}"
            );
        }
    }
    let (ring, query) = (Algorithm::named("ring"), Query { collective: Allreduce, ranks: 10, bytes: 8, widening: 1 });
    assert_eq!(
        cluster.choose(&query, &Constraints { flat: true, levels: std::slice::from_ref(&ring) }),
        Strategy::Flat(ring.unwrap())
    );
}

#[test]
fn a_ring_over_many_hosts_stays_small() {
    let cluster = cluster(&hosts_of(&[4; 5000]));
    let query = Query { collective: Allreduce, ranks: 20_000, bytes: 1 << 30, widening: 1 };
    let strategy = cluster.choose(&query, &Constraints { flat: false, levels: &[Algorithm::named("ring")] });
    let task = Task { collective: Allreduce, ranks: 20_000, rank: 777, root: 0 };
    assert!(strategy.schedule(&task, Some(&cluster.layout)).lanes.iter().flatten().count() <= 10);
}

#[test]
fn bad_layouts_are_refused() {
    let refusal = |levels: &[&[u32]]| Layout::new(levels).unwrap_err().to_string();
    assert!(refusal(&[]).contains("levels of labels, not 0"));
    assert!(refusal(&[&[]]).contains("ranks, not 0"));
    assert_eq!(refusal(&[&[0, 1], &[0]]), "level 1 has 1 labels, but level 0 has 2");
}

#[test]
fn the_verifier_rejects_broken_hierarchies() {
    let cluster = cluster(&[0, 0, 1, 1]);
    let flaw = |collective, damage: &dyn Fn(usize, &mut Schedule)| {
        let mut all = schedules(&chosen(&cluster, collective, 16 << 20), &cluster.layout, collective, 0);
        all.iter_mut().enumerate().for_each(|(rank, schedule)| damage(rank, schedule));
        verify_schedules(collective, 0, &all).unwrap_err()
    };
    assert_eq!(flaw(Allreduce, &|_, it| it.lanes[0][0].after = None).kind, FlawKind::Race);
    assert_eq!(flaw(Allreduce, &|_, it| it.lanes[0][0].steps[0].span.window.base = 2).kind, FlawKind::Malformed);
    assert!(flaw(ReduceScatter, &|_, it| it.scratch_chunks = 1).cause.contains("which has room for 1"));
    assert_eq!(flaw(Allgather, &|_, it| it.order = None).kind, FlawKind::OutOfBounds);
    assert!(flaw(Allgather, &|_, it| it.order = Some([0, 1, 1, 3].into())).cause.contains("each rank's block once"));
    let only_one = |rank, it: &mut Schedule| it.order = it.order.take().filter(|_| rank != 2);
    assert!(flaw(Allgather, &only_one).cause.contains("disagree on the order"));

    // A host that folds its own result unrounded gets other bits than the host that it sends it to.
    let unrounded = |_, it: &mut Schedule| {
        let steps = it.lanes.iter_mut().flatten().flat_map(|round| &mut round.steps);
        for operand in steps.flat_map(|step| step.sources.iter_mut().chain(&mut step.destinations)) {
            if let Operand::Scratch(_, form) = operand {
                *form = Form::Partial;
            }
        }
    };
    assert_eq!(flaw(Allreduce, &unrounded).kind, FlawKind::Divergent);
}
