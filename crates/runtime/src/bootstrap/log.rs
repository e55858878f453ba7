//! Logs what a rank has found at start-up.

use std::collections::BTreeSet;

use tutti_settings::{Level, Settings};
use tutti_transport::shm::numa;

use crate::group::Group;

/// Says by which links the rank reaches the others.
pub fn links(group: &Group, settings: &Settings) {
    let rank = group.rank;
    let size = group.size;
    let intra_node = group.shm.members.len() - 1;
    let single_copy =
        group.origin.single_copy_obstacle.as_ref().map_or("on".into(), |obstacle| format!("off, since {obstacle}"));
    settings.log(
        Level::Info,
        format_args!("rank {rank} of {size} uses shared memory with {intra_node} others; single copy is {single_copy}"),
    );
    if let Some(fabric) = group.remote.as_ref().and_then(|remote| remote.peers.fabric_name()) {
        settings
            .log(Level::Info, format_args!("rank {rank} uses libfabric's {fabric} with the rest: as the settings say"));
    } else if let Some(remote) = &group.remote {
        let rails = (0..remote.peers.rails())
            .map(|rail| remote.peers.address(rank, rail).to_string())
            .collect::<Vec<_>>()
            .join(" and ");
        let why = match remote.peers.network.listeners.rails[0].is_nearest() {
            true => "its nearest NIC",
            false if settings.interfaces.is_empty() => "the address that reached the meeting",
            false => "as `interfaces` says",
        };
        settings.log(Level::Info, format_args!("rank {rank} uses TCP with the rest, at {rails}: {why}"));
    }
}

/// Says what follows from where the ranks are bound, if anything does.
pub fn binding(group: &Group, settings: &Settings) {
    if settings.log < Level::Info {
        return;
    }
    let rank = group.rank;
    for node in BTreeSet::from_iter(
        group.shm.neighbours().filter_map(|member| Some(group.shm.numa_placement(member.rank)?.node)),
    ) {
        let (verb, why) =
            numa::obstacle(node).map_or(("puts", String::new()), |why| ("cannot put", format!(": {why}")));
        let what =
            format_args!("rank {rank} {verb} what it sends to ranks on NUMA node {node} in that node's memory{why}");
        settings.log(Level::Info, what);
    }
    let groups = |labels: &Vec<u32>| BTreeSet::from_iter(labels).len().to_string();
    let inner = Vec::from_iter(group.levels(settings)[1..].iter().map(groups));
    if rank == 0 && !inner.is_empty() {
        let groups = inner.join(" and ");
        let choice = settings.levels;
        let what = format_args!("within hosts, the ranks are bound in {groups} groups; `levels` is {choice}");
        settings.log(Level::Info, what);
    }
}
