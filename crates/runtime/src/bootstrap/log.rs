//! Logs what a rank has found at start-up.

use std::collections::BTreeSet;

use tutti_settings::{Level, Settings};
use tutti_transport::shm::homes;

use crate::roster::Roster;

/// Says by which links the rank reaches the others.
pub fn links(roster: &Roster, settings: &Settings) {
    let (rank, size, near) = (roster.rank, roster.size, roster.shm.members.len() - 1);
    let single_copy =
        roster.origin.single_copy_obstacle.as_ref().map_or("on".into(), |obstacle| format!("off, since {obstacle}"));
    settings.log(
        Level::Info,
        format_args!("rank {rank} of {size} uses shared memory with {near} others; single copy is {single_copy}"),
    );
    if let Some(fabric) = roster.reach.as_ref().and_then(|reach| reach.peers.fabric_name()) {
        settings
            .log(Level::Info, format_args!("rank {rank} uses libfabric's {fabric} with the rest: as the settings say"));
    } else if let Some(reach) = &roster.reach {
        let rails = (0..reach.peers.rails())
            .map(|rail| reach.peers.address(rank, rail).to_string())
            .collect::<Vec<_>>()
            .join(" and ");
        let why = match reach.peers.network.listeners.rails[0].is_nearest() {
            true => "its nearest NIC",
            false if settings.interfaces.is_empty() => "the address that reached the meeting",
            false => "as `interfaces` says",
        };
        settings.log(Level::Info, format_args!("rank {rank} uses TCP with the rest, at {rails}: {why}"));
    }
}

/// Says what follows from where the ranks are bound, if anything does.
pub fn binding(roster: &Roster, settings: &Settings) {
    if settings.log < Level::Info {
        return;
    }
    let rank = roster.rank;
    for node in
        BTreeSet::from_iter(roster.shm.neighbours().filter_map(|member| Some(roster.shm.home(member.rank)?.node)))
    {
        let (verb, why) =
            homes::obstacle(node).map_or(("puts", String::new()), |why| ("cannot put", format!(": {why}")));
        let what =
            format_args!("rank {rank} {verb} what it sends to ranks on NUMA node {node} in that node's memory{why}");
        settings.log(Level::Info, what);
    }
    let groups = |labels: &Vec<u32>| BTreeSet::from_iter(labels).len().to_string();
    let inner = Vec::from_iter(roster.levels(settings)[1..].iter().map(groups));
    if rank == 0 && !inner.is_empty() {
        let (groups, choice) = (inner.join(" and "), settings.levels);
        let what = format_args!("within hosts, the ranks are bound in {groups} groups; `levels` is {choice}");
        settings.log(Level::Info, what);
    }
}
