//! Single collectives.

use tutti_sim::Operation::{self, Allgather, Allreduce, Alltoall, Broadcast};
use tutti_sim::{Axis, Blueprint, Cluster, Gpu, Options, Parallelism, Routing, Shape, Simulator};

use crate::{by_flows, h100, nccl, near, predict, refused};

const GIB: u64 = 1 << 30;

#[test]
fn the_fidelities_agree_on_an_uncongested_fabric() {
    let mut apart = Vec::new();
    for nodes in [1, 2, 5] {
        let mut cluster = h100(nodes);
        cluster.collnet = true;
        let forced = ["ring", "tree", "nvls", "nvls_tree", "collnet_direct", "collnet_chain"];
        let forced = forced.into_iter().take(if nodes == 1 { 3 } else { 6 }).map(|it| (nccl(it), &[Allreduce][..]));
        for (options, operations) in
            [(Options::default(), Operation::ALL), (nccl(""), Operation::ALL)].into_iter().chain(forced)
        {
            let simulators = [options.clone(), by_flows(options)].map(|it| Simulator::new(&cluster, it).unwrap());
            let teams = simulators.each_ref().map(Simulator::everyone);
            for (&operation, power) in operations.iter().flat_map(|it| [10, 18, 23, 26, 30].map(|power| (it, power))) {
                let [one, other] = teams.each_ref().map(|team| team.predict(operation, 1 << power).unwrap());
                if (one.time_us / other.time_us - 1.0).abs() > 0.05 {
                    apart.push(format!("{operation} on {nodes} hosts: {} by flows, but {one:?}", other.time_us));
                }
            }
        }
    }
    assert!(apart.is_empty(), "{}", apart.join("\n"));
}

#[test]
fn a_large_allreduce_on_slow_links_takes_what_its_bytes_need() {
    for (nodes, ranks, nics) in [(2, 1, 1), (2, 2, 2), (4, 2, 1)] {
        let hosts = Blueprint {
            nodes,
            gpus_per_node: ranks,
            nics_per_node: Some(nics),
            nic_gbit: 1.0,
            ..Blueprint::of(Gpu::None)
        };
        let least_us = 2.0 * f64::from(nodes - 1) / f64::from(nodes) * GIB as f64 / (125.0 * f64::from(nics));
        near(predict(&hosts.build().unwrap(), Options::default(), Allreduce, GIB).time_us, 1.015 * least_us, 0.015);
    }
}

#[test]
fn merged_turns_keep_the_load_on_every_link() {
    // The first is unrolled whole; the others are merged or sampled.
    for nodes in [4, 256] {
        let (cluster, ranks) = (h100(nodes), f64::from(nodes) * 8.0);
        let simulator = Simulator::new(&cluster, nccl("")).unwrap();
        let team = simulator.everyone();
        for (operation, share) in [(Allgather, (ranks - 1.0) / ranks / 8.0), (Alltoall, (ranks - 8.0) / ranks)] {
            let links = team.busiest(operation, &team.predict(operation, GIB).unwrap()).unwrap();
            near(links.iter().find(|link| link.name.contains("nic")).unwrap().bytes, share * GIB as f64, 0.005);
        }
    }
}

#[test]
fn nccl_chooses_as_its_cost_model_says() {
    let chosen = |cluster: &Cluster, bytes| {
        let choice = Simulator::new(cluster, nccl("")).unwrap().everyone().choose(Allreduce, bytes).unwrap();
        format!("{} {} {}", choice.algorithm, choice.protocol.name(), choice.channels)
    };
    assert_eq!(chosen(&h100(1), 1 << 10), "ring ll 1");
    assert_eq!(chosen(&h100(1), GIB), "nvls simple 16");
    assert_eq!(chosen(&h100(2), GIB), "nvls_tree simple 16");
    assert_eq!(chosen(&h100(64), 1 << 10), "tree ll 1");
    assert_eq!(chosen(&Blueprint::of(Gpu::Gh200).build().unwrap(), GIB), "ring simple 24");
    refused(
        Simulator::new(&h100(2), nccl("collnet_chain")).unwrap().everyone().choose(Allreduce, 8),
        "does not reduce",
    );
}

#[test]
fn flows_follow_what_they_depend_on() {
    let cluster = h100(3);
    for (options, operation) in [
        (nccl("ring"), Allreduce),
        (nccl("nvls_tree"), Allreduce),
        (nccl(""), Broadcast),
        (Options::default(), Allreduce),
    ] {
        let is_ring = options.algorithm.as_deref() == Some("ring");
        let simulator = Simulator::new(&cluster, by_flows(options)).unwrap();
        let (team, bytes) = (simulator.everyone(), 96 << 20);
        let flows = team.flows(operation, bytes).unwrap();
        for flow in &flows {
            for (ids, is_whole) in [(&flow.after, true), (&flow.fed_by, false)] {
                for earlier in ids.iter().map(|&id| &flows[id as usize]) {
                    assert_eq!(earlier.destination, flow.source);
                    assert!(
                        earlier.end_us <= 1e-3 + if is_whole { flow.start_us } else { flow.end_us },
                        "{earlier:?} {flow:?}"
                    );
                }
            }
        }
        assert!(flows.iter().any(|flow| flow.after.len() + flow.fed_by.len() > 0));
        near(
            flows.iter().map(|flow| flow.end_us).fold(0.0, f64::max),
            team.predict(operation, bytes).unwrap().time_us,
            1e-9,
        );
        if is_ring {
            assert_eq!(flows.len(), 2 * 23 * 24 * 8);
            near(flows.iter().map(|flow| flow.bytes).sum(), 2.0 * 23.0 * bytes as f64, 1e-6);
        }
        assert!(operation != Broadcast || flows.iter().all(|flow| flow.destination != Some(0)));
    }
}

#[test]
fn congestion_and_faults_cost_what_they_take_away() {
    let leaves = |oversubscription| Blueprint {
        nodes: 8,
        shape: Shape::FatTree,
        leaf_ports: 16,
        oversubscription,
        ..Blueprint::of(Gpu::H100)
    };
    let busy_us = |cluster: &Cluster, options, operation| {
        let prediction = predict(cluster, options, operation, 16 * GIB);
        prediction.time_us - prediction.latency_us
    };
    for options in [nccl(""), by_flows(nccl(""))] {
        let sound = leaves(1.0).build().unwrap();
        let [alltoall, allgather] = [Alltoall, Allgather].map(|operation| busy_us(&sound, options.clone(), operation));
        // Of a rank's 56 blocks for other hosts, 48 leave its leaf.
        near(busy_us(&leaves(4.0).build().unwrap(), options.clone(), Alltoall), 4.0 * 48.0 / 56.0 * alltoall, 0.03);

        let (mut halved, mut failed, mut slow, mut hashed) =
            (sound.clone(), sound.clone(), sound.clone(), sound.clone());
        halved.degrade("nic9", 0.5).unwrap();
        failed.degrade("nic9", 0.0).unwrap();
        slow.slow_down(9, 2.0).unwrap();
        for cluster in [halved, failed, slow] {
            near(busy_us(&cluster, options.clone(), Alltoall), 2.0 * alltoall, 0.03);
        }
        hashed.routing = Routing::Hashed;
        assert!(busy_us(&hashed, options, Allgather) > 1.2 * allgather);
    }
    refused(leaves(1.0).build().unwrap().degrade("leaf1", 0.0), "disconnected");
    refused(leaves(1.0).build().unwrap().degrade("leaf9", 0.5), "has no `leaf9`");
}

#[test]
fn groups_that_share_a_nic_contend() {
    let cluster = Blueprint { nodes: 4, nics_per_node: Some(1), ..Blueprint::of(Gpu::H100) }.build().unwrap();
    for options in [nccl("ring"), by_flows(nccl("ring"))] {
        let simulator = Simulator::new(&cluster, options).unwrap();
        let groups = Parallelism::new(32, 8, 1, 1).unwrap().groups(Axis::Data, 0..32);
        let time_us =
            |groups: &[Vec<u32>]| simulator.team(groups.into()).unwrap().predict(Allreduce, 16 * GIB).unwrap().time_us;
        near(time_us(&groups), 8.0 * time_us(&groups[..1]), 0.01);
    }
}

#[test]
fn a_call_too_large_for_flows_names_the_other_fidelity() {
    refused(Simulator::new(&h100(512), by_flows(nccl(""))).unwrap().everyone().predict(Alltoall, GIB), "analytical");
}

#[test]
fn groups_partition_the_world_in_megatrons_order() {
    let sizes = Parallelism::new(48, 2, 3, 4).unwrap();
    let of = |axis| sizes.group(axis, 19).collect::<Vec<_>>();
    assert_eq!([of(Axis::Tensor), of(Axis::Pipeline)], [vec![18, 19], vec![3, 19, 35]]);
    assert_eq!([of(Axis::Expert), of(Axis::ExpertData)], [vec![17, 19, 21, 23], vec![19, 27]]);
    assert_eq!(of(Axis::Data), [17, 19, 21, 23, 25, 27, 29, 31]);
    for &axis in Axis::ALL {
        let mut all = sizes.groups(axis, 0..48).concat();
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..48));
    }
    refused(Parallelism::new(48, 5, 1, 1), "does not divide");
}

#[test]
fn channels_use_every_rail() {
    let cluster = h100(3);
    let channels = Simulator::new(&cluster, nccl("")).unwrap().everyone().channels();
    assert_eq!(channels.rings[2][..9], [2, 3, 4, 5, 6, 7, 0, 1, 10]);
    assert_eq!([channels.rings.len(), channels.trees.len(), channels.nvls.len()], [8, 16, 16]);
    for tree in channels.trees.iter().chain(&channels.nvls) {
        assert_eq!(tree.iter().filter(|node| node.parent.is_none()).count(), 1);
        for node in tree {
            assert!(
                node.children
                    .iter()
                    .all(|&child| tree.iter().any(|it| (it.rank, it.parent) == (child, Some(node.rank))))
            );
        }
    }
}

#[test]
fn thread_blocks_that_limit_a_call_are_its_busiest_link() {
    let cluster = h100(1);
    let busiest = |channels| {
        let simulator = Simulator::new(&cluster, Options { channels, ..Options::default() }).unwrap();
        let (team, prediction) = (simulator.everyone(), simulator.everyone().predict(Allreduce, GIB).unwrap());
        (team.busiest(Allreduce, &prediction).unwrap().remove(0), prediction.time_us)
    };
    let [(few, few_us), (many, many_us)] = [Some(2), Some(32)].map(busiest);
    assert_eq!((few.name.as_str(), few.count), ("gpu0 thread blocks", 8));
    assert!((0.9..=1.0).contains(&few.utilization) && !many.name.contains("blocks") && many_us < few_us / 2.0);
    refused(Simulator::new(&cluster, Options { channels: Some(4), ..nccl("") }), "for Tutti on GPUs");
}

#[test]
fn tuttis_data_between_hosts_passes_the_proxy_thread_and_every_rail() {
    let sent = |nic_gbit| {
        let cluster = Blueprint { nodes: 2, nic_gbit, ..Blueprint::of(Gpu::H100) }.build().unwrap();
        let simulator = Simulator::new(&cluster, Options::default()).unwrap();
        let team = simulator.team(vec![vec![0, 8]]).unwrap();
        let prediction = team.predict(Operation::Send, GIB).unwrap();
        (prediction.algbw_gb_s, team.busiest(Operation::Send, &prediction).unwrap().remove(0).name)
    };
    let [(slow_gb_s, slow), (fast_gb_s, fast)] = [8.0, 400.0].map(sent);
    near(slow_gb_s, 8.0, 0.03);
    near(fast_gb_s, 12.0, 0.01);
    assert!(slow.contains("nic") && fast == "gpu0 proxy thread", "{slow}, {fast}");
}

#[test]
fn a_reduction_in_the_fabric_climbs_to_the_tier_that_joins_its_ranks() {
    let cluster = |nodes, oversubscription, routing| {
        let plan = Blueprint { nodes, leaf_ports: 2, pod_leaves: 16, oversubscription, ..Blueprint::of(Gpu::H100) };
        let mut cluster = plan.build().unwrap();
        (cluster.collnet, cluster.routing) = (true, routing);
        cluster
    };
    for (options, routing) in [(nccl("nvls"), Routing::Adaptive), (by_flows(nccl("nvls")), Routing::Hashed)] {
        let call = |nodes, ratio, bytes| predict(&cluster(nodes, ratio, routing), options.clone(), Allreduce, bytes);
        // A cable up and one down, for the spines and again for the cores.
        let [leaf, spine, core] = [2, 4, 8].map(|nodes| call(nodes, 1.0, 1024).latency_us);
        near(spine - leaf, 1.0, 0.01);
        near(core - spine, 1.0, 0.01);
        // A leaf sends up one copy for its two ports.
        let [full, half, eighth] = [1.0, 2.0, 8.0].map(|ratio| call(4, ratio, 64 * GIB).time_us);
        near(half, full, 0.001);
        near(eighth, 1.02 * 8.0 * GIB as f64 / 12_500.0, 0.02);
        near(call(4, 16.0, 64 * GIB).time_us, 2.0 * eighth, 0.001);
    }
}

#[test]
fn slow_ranks_that_share_a_nic_slow_it_once() {
    let mut cluster = Blueprint { nodes: 2, nics_per_node: Some(1), ..Blueprint::of(Gpu::H100) }.build().unwrap();
    let sound_us = predict(&cluster, nccl(""), Alltoall, GIB).time_us;
    (0..3).for_each(|gpu| cluster.slow_down(gpu, 2.0).unwrap());
    near(predict(&cluster, nccl(""), Alltoall, GIB).time_us, 2.0 * sound_us, 0.01);
    refused(cluster.slow_down(1, 2.0), "named twice");
}

#[test]
fn numbers_without_their_full_effect_are_noted() {
    let usual = Blueprint { nodes: 2, nic_gbit: 800.0, ..Blueprint::of(Gpu::H100) };
    let [narrow, wide] = [63.0, 126.0].map(|pci_gbyte| Blueprint { pci_gbyte, ..usual.clone() }.build().unwrap());
    assert!(narrow.notes[0].contains("63 of a rail's 100 GB/s") && wide.notes.is_empty());
    let [narrow_us, wide_us] = [narrow, wide].map(|it| predict(&it, nccl(""), Alltoall, 16 * GIB).time_us);
    near(narrow_us / wide_us, 100.0 / 63.0, 0.01);
    let flat = Blueprint { shape: Shape::FatTree, oversubscription: 8.0, core_oversubscription: 2.0, ..usual };
    assert_eq!(flat.build().unwrap().notes.iter().filter(|note| note.contains("has no effect")).count(), 2);
}

#[test]
fn sizes_that_are_timed_side_by_side_take_what_they_do_alone() {
    let (cluster, sizes) = (h100(128), [GIB, 1 << 10, 1 << 22, 0, 1 << 26, 1 << 10]);
    let [one, other] = [(); 2].map(|()| Simulator::new(&cluster, Options::default()).unwrap());
    let (together, team) = (one.everyone().predict_sizes(Allreduce, &sizes).unwrap(), other.everyone());
    assert_eq!(together, sizes.map(|bytes| team.predict(Allreduce, bytes).unwrap()));
    assert_ne!(together[0].choice.algorithm, together[1].choice.algorithm);
}
