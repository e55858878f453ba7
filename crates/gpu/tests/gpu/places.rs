//! Which GPUs use each other's memory. The protocol tells: LL128 needs NVLink, and LL some peer access.

use tutti_mock_cuda::sysfs::{GPUS, Tree};
use tutti_runtime::Collective::Allreduce;

use crate::cases::{check_messages, plain};
use crate::job::{Desk, Pairs, Rank, has_mock, placed, processes};

fn best_protocol(rank: &Rank) -> String {
    check_messages(rank, &[100]);
    let chosen = rank.gpu.algorithm(&plain(rank, Allreduce, 1)).unwrap();
    chosen.split_once('/').unwrap().1.into()
}

fn protocol_between(gpus: &[usize], pairs: Pairs) -> String {
    let places = Vec::from_iter(gpus.iter().map(|&gpu| (0, gpu)));
    placed(&places, pairs, |rank| best_protocol(&rank)).remove(0)
}

#[test]
fn ll128_is_used_only_over_nvlink_or_within_a_gpu() {
    if has_mock() {
        let protocols = [0, 1, 2, 3].map(|other| protocol_between(&[0, other], &[("gpu_protocol", "ll128")]));
        assert_eq!(protocols, ["ll128", "ll128", "simple", "simple"]);
    }
}

#[test]
fn peer_access_goes_as_far_as_the_distance_allows() {
    if !has_mock() {
        return;
    }
    let machine = Tree::regular(2, 1, 2, 1);
    GPUS.iter().zip([0, 0, 1, 1]).for_each(|(bus_id, node)| machine.gpu(bus_id, node));
    let sysroot = machine.path().to_str().unwrap();
    let is_direct = |gpus: &[usize], distance| {
        protocol_between(gpus, &[("sysroot", sysroot), ("gpu_peer_distance", distance)]) != "simple"
    };
    // GPU 2 is under the other processor.
    assert!(is_direct(&[0, 0], "loc") && !is_direct(&[0, 1], "loc") && is_direct(&[0, 1], "nvl"));
    assert!(!is_direct(&[0, 2], "phb") && is_direct(&[0, 2], "sys"));
    assert!(!is_direct(&[0, 2, 3], "auto"));
}

#[test]
fn nvlink_is_known_where_each_process_sees_one_gpu() {
    if let Ok(rank) = std::env::var("TEST_RANK") {
        // SAFETY: this process runs no other test.
        unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", rank) };
    }
    if has_mock() {
        processes(&[2], |mut process| {
            let desk = Desk::new(0);
            let rank = process.join(&desk, &[("gpu_protocol", "ll128"), ("gpu_peer_distance", "nvl")]);
            assert_eq!(best_protocol(&rank), "ll128");
        });
    }
}

#[test]
fn ranks_may_differ_in_peer_access_and_in_their_limit_on_blocks() {
    processes(&[3], |mut process| {
        let desk = Desk::new(0);
        let own = [("gpu_peer_access", "false"), ("gpu_channels", "2"), ("gpu_channels", "5")][process.rank];
        check_messages(&process.join(&desk, &[own]), &[100, 100_000]);
    });
}
