//! The plans that real machines would get, made without a GPU.

use std::collections::HashMap;

use bytemuck::Zeroable;
use tutti_plan::ALGORITHMS;
use tutti_plan::Collective::{Allgather, Allreduce, Alltoall, ReduceScatter};
use tutti_plan::gpu::{GpuConfig, GpuLocation, PeerAccess};
use tutti_runtime::{DataType, Operation, Settings};

use super::*;
use crate::layout::STAGED_PROGRAM_WORDS;
use crate::links::Side;
use crate::messages::{Message, Sender};

/// H100s with NVLink within each host, and a process for each.
struct Cluster {
    hosts: Vec<u32>,
    config: GpuConfig,
    settings: Settings,
}

/// One rank's links, without memory behind them.
struct FakeEngine<'a> {
    hosts: &'a [u32],
    rank: Rank,
    ids: HashMap<End, u32>,
}

impl Resources for FakeEngine<'_> {
    fn open(&mut self, end: End) -> Result<Link> {
        let next = self.ids.len() as u32;
        let is_direct = self.hosts[end.peer as usize] == self.hosts[self.rank as usize];
        let traits = if is_direct { Link::LINES } else { Link::PROXIED };
        Ok(Link { id: *self.ids.entry(end).or_insert(next), traits, ..Link::zeroed() })
    }

    fn keep(&mut self, _: &[u64]) -> Result<Address> {
        Ok(0)
    }

    fn store(&mut self, _: &[u64]) -> Result<Address> {
        Ok(0)
    }

    fn name(&mut self, _: Signature, _: bool) -> u32 {
        0
    }
}

impl Cluster {
    fn new(hosts: u32, gpus: u32) -> Self {
        Self::of(Vec::from_iter((0..hosts * gpus).map(|rank| rank / gpus)))
    }

    /// `hosts` has each rank's.
    fn of(hosts: Vec<u32>) -> Self {
        let location = |(&host, rank): (&u32, u64)| GpuLocation {
            host,
            process: rank,
            gpu: u128::from(rank).to_le_bytes(),
            multiprocessors: 132,
        };
        let has_direct = hosts.iter().filter(|&&host| host == 0).count() > 1;
        let peer_access = PeerAccess { is_full: true, has_direct, has_long_stores: true };
        let config =
            GpuConfig::new(&Vec::from_iter(hosts.iter().zip(0..).map(location)), peer_access, Default::default())
                .unwrap();
        Self { hosts, config, settings: Settings::default() }
    }

    fn planner(&self, rank: Rank) -> Planner<'_> {
        Planner { rank, config: &self.config, settings: &self.settings }
    }

    fn plan(&self, rank: Rank, call: &Call) -> Result<Item> {
        let mut engine = FakeEngine { hosts: &self.hosts, rank, ids: HashMap::new() };
        // Buffers that are far apart.
        let call = call.clone().between(std::ptr::dangling::<u8>(), std::ptr::without_provenance_mut(1 << 50));
        Plans::default().find(&call, false, &self.planner(rank), &mut engine).map(|plan| plan.item)
    }

    /// A row of the table of plans. `bytes` are those of the larger buffer.
    fn row(&self, collective: Collective, data_type: DataType, operation: Operation, bytes: usize) -> String {
        let blocks = if collective.has_blocks() { self.hosts.len() } else { 1 };
        let call = Call::new(collective, data_type, operation, bytes / data_type.size() / blocks);
        let item = self.plan(1, &call).unwrap();
        let Choice { strategy, protocol, .. } = self.planner(1).choose(&call);
        let slice = (item.call.share << item.call.narrow_shift) as f64 / 1024.0;
        let operation = if collective.reduces() { format!(" {operation}") } else { String::new() };
        format!(
            "{collective} {data_type}{operation} {} KiB: {strategy}, {}, {} blocks, {slice} KiB, {} words",
            bytes >> 10,
            protocol.name(),
            item.call.channels,
            item.program_words
        )
    }

    fn send(&self, peer: Rank, bytes: usize) -> String {
        let is_direct = |peer: Rank| self.hosts[peer as usize] == 0;
        let sender = Sender { rank: 0, model: self.planner(0).for_messages(), is_direct: &is_direct };
        let message =
            Message { peer, side: Side::Sending, data: std::ptr::null(), count: bytes, data_type: DataType::U8 };
        let call = sender.step(&message).call.unwrap();
        let place = if is_direct(peer) { "within a host" } else { "between hosts" };
        let protocol = Protocol::ALL[usize::from(call.protocol)].name();
        format!("send {place} {} KiB: {protocol}, {} blocks, {} KiB", bytes >> 10, call.channels, call.share >> 10)
    }
}

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

#[test]
fn the_plans_for_8_16_and_64_gpus_are_those_in_the_table() {
    let mut table = String::new();
    for (hosts, gpus) in [(1, 8), (2, 8), (8, 8), (64, 1)] {
        let cluster = Cluster::new(hosts, gpus);
        let config = &cluster.config;
        let memory = config.pool_bytes(gpus as usize - 1) + config.channels * config.scratch_bytes;
        let mut rows = vec![format!("# {hosts} x {gpus} GPUs, {} MiB each", memory / MIB)];
        for bytes in [KIB, MIB, GIB] {
            rows.push(cluster.row(Allreduce, DataType::F32, Operation::Sum, bytes));
        }
        rows.push(cluster.row(Allreduce, DataType::Bf16, Operation::Sum, GIB));
        rows.push(cluster.row(Allreduce, DataType::Bf16, Operation::Average, GIB));
        rows.push(cluster.row(ReduceScatter, DataType::Bf16, Operation::Sum, GIB));
        rows.push(cluster.row(Allgather, DataType::Bf16, Operation::Sum, MIB));
        rows.push(cluster.row(Allgather, DataType::Bf16, Operation::Sum, GIB));
        rows.push(cluster.row(Alltoall, DataType::Bf16, Operation::Sum, GIB));
        for peer in [1, hosts * gpus - 1] {
            rows.extend([16 * KIB, 256 * KIB, GIB].map(|bytes| cluster.send(peer, bytes)));
        }
        let mut seen = std::collections::HashSet::new();
        rows.retain(|row| seen.insert(row.clone()));
        table += &(rows.join("\n") + "\n");
    }
    assert!(table == include_str!("table.txt"), "the plans differ from table.txt, and are now:\n{table}");
}

#[test]
fn a_rings_program_does_not_grow_with_the_ranks() {
    for hosts in [16, 4096] {
        let mut cluster = Cluster::new(hosts, 1);
        cluster.settings.set("gpu_algorithm", "ring").unwrap();
        let item = cluster.plan(5, &Call::new(Allreduce, DataType::F32, Operation::Sum, GIB)).unwrap();
        assert!(item.program_words as usize <= STAGED_PROGRAM_WORDS / 2, "{} words among {hosts}", item.program_words);
    }
}

#[test]
fn every_rank_can_plan_every_call_and_all_cut_it_alike() {
    let layouts =
        [vec![0; 5], vec![0, 1, 2], vec![0, 0, 1, 1], vec![0, 1, 0, 1, 1], Vec::from_iter((0..24).map(|it| it / 2))];
    let operations = [Operation::Sum, Operation::Average, Operation::PremulSum];
    let algorithms = ALGORITHMS.iter().map(|it| it.name()).chain(["auto"]);
    for (algorithm, hosts) in algorithms.flat_map(|it| layouts.clone().map(|hosts| (it, hosts))) {
        let mut cluster = Cluster::of(hosts);
        cluster.settings.set("gpu_algorithm", algorithm).unwrap();
        let collectives = Collective::ALL.into_iter().filter(|it| !it.has_counts());
        for (collective, operation) in collectives.flat_map(|it| operations.map(|operation| (it, operation))) {
            for count in [8, 100_000, 100_000_000] {
                let call = Call::new(collective, DataType::Bf16, operation, count);
                let cuts = Vec::from_iter((0..cluster.hosts.len() as Rank).map(|rank| {
                    let item = cluster.plan(rank, &call).unwrap();
                    [item.segments, item.call.channels, item.call.share, item.call.turns]
                }));
                assert!(cuts.iter().all(|cut| *cut == cuts[0]), "{call:?} by {algorithm}: {cuts:?}");
            }
        }
    }
}

#[test]
fn an_alltoallv_of_many_ranks_fits_the_op_queues_of_one_item() {
    for (hosts, op_queues) in [(32, 511), (33, 511), (128, 511)] {
        let cluster = Cluster::new(hosts, 8);
        let blocks = Vec::from_iter((0..cluster.hosts.len()).map(|rank| rank * 100..rank * 100 + 7));
        let blocks = Some(tutti_runtime::Blocks { input: blocks.clone(), output: blocks }.into());
        let call = Call { blocks, ..Call::new(Collective::Alltoallv, DataType::F32, Operation::Sum, 0) };
        assert_eq!(cluster.plan(5, &call).unwrap().op_queues, op_queues);
    }
}
