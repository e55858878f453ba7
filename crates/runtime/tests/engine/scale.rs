//! Jobs of more hosts than a rank has descriptors for, and communicators that share or join a running job.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use tutti_runtime::{Communicator, ErrorKind, UniqueId};

use crate::bed::Bed;
use crate::faults::assert_names;
use crate::job::{
    DONE, KILLED, Launcher, allreduce, as_rank, barrier, die_after, finish, idle_error, processes_on_any_hosts,
};
use crate::network::{LISTENING, tcp_sockets};

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Starts, loses a rank and shrinks, with a hard limit on descriptors. Rank 0 prints the CPU time of all ranks.
fn lose_a_rank(size: usize, hosts: usize, descriptors: u64) {
    let victim = size / 2;
    as_rank(&[("timeout", "240")], |settings| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(descriptors), maximum: Some(descriptors) }).unwrap();
        let began = cpu_time();
        let comm = Communicator::from_env(&settings).unwrap();
        let starting = cpu_time() - began;
        assert_eq!(allreduce(&comm, &[1]).unwrap(), [size as u32]);
        (comm.rank() == victim).then(|| die_after(size as u64));
        assert_names(&barrier(&comm).unwrap_err(), ErrorKind::PeerLost, victim, "has died");
        let failed = cpu_time();
        let rest = comm.shrink(&[victim]).unwrap();
        let times = [starting, cpu_time() - failed].map(|time| time.as_micros() as u32);
        let [starting, shrinking, ranks] = allreduce(&rest, &[times[0], times[1], 1]).unwrap()[..] else { panic!() };
        assert_eq!(ranks as usize, size - 1);
        if rest.rank() == 0 {
            eprintln!(
                "{size} ranks took {} ms of CPU to start, and {} ms to shrink",
                starting / 1000,
                shrinking / 1000
            );
        }
    });
    let expected = Vec::from_iter((0..size).map(|rank| if rank == victim { KILLED } else { DONE }));
    assert_eq!(finish(Launcher::new(size).spawn(hosts)), expected);
}

#[test]
fn no_rank_needs_a_descriptor_for_every_host() {
    lose_a_rank(100, 100, 90);
}

#[test]
#[ignore = "starts 1,024 processes"]
fn a_thousand_ranks_start_and_shrink() {
    lose_a_rank(1024, 128, 256);
}

#[test]
fn relays_on_other_machines_take_further_relays() {
    as_rank(&[], |mut settings| {
        let rank = settings.rank.unwrap().to_string();
        settings.set("host_id", &rank).unwrap();
        let comm = Communicator::from_env(&settings).unwrap();
        assert_eq!(allreduce(&comm, &[1]).unwrap(), [24]);
    });
    let Some(bed) = Bed::new() else { return };
    let hosts = Vec::from_iter((0..24).map(|rank| usize::from(rank > 1)));
    assert_eq!(finish(bed.spawn(&Launcher::new(24), &hosts, &[])), [DONE; 24]);
}

/// An id that rank 0 of `comm` makes.
fn share_id(comm: &Communicator) -> UniqueId {
    let own = if comm.rank() == 0 { UniqueId::generate(comm.settings()).unwrap().to_bytes() } else { [0; _] };
    let bytes = Vec::from_iter(allreduce(comm, &own.map(u32::from)).unwrap().into_iter().map(|byte| byte as u8));
    UniqueId::from_bytes(bytes.try_into().unwrap()).unwrap()
}

#[test]
fn a_communicator_with_a_longer_timeout_gets_a_failure_detector_of_its_own() {
    processes_on_any_hosts(&[DONE; 2], &[], |mut settings| {
        let world = Communicator::from_env(&settings).unwrap();
        settings.set("timeout", "120").unwrap();
        let patient = Communicator::join_beside(Some(&world), &share_id(&world), world.rank(), 2, &settings).unwrap();
        let listeners = tcp_sockets().iter().filter(|(_, state)| state == LISTENING).count();
        assert_eq!(listeners, 2 * usize::from(world.spans_hosts()));
        barrier(&patient).unwrap();
    });
}

#[test]
fn some_ranks_of_a_job_make_a_communicator_that_shares_it_and_outlives_the_first() {
    processes_on_any_hosts(&[DONE, DONE, DONE, KILLED], &[], |settings| {
        let world = Communicator::from_env(&settings).unwrap();
        let id = share_id(&world);
        let Some(rank) = [3, 0, 1].iter().position(|&member| member == world.rank()) else { return };
        let some = Communicator::join_beside(Some(&world), &id, rank, 3, &settings).unwrap();
        let listeners = tcp_sockets().iter().filter(|(_, state)| state == LISTENING).count();
        assert_eq!(listeners, usize::from(world.spans_hosts()));
        drop(world);
        assert_eq!(allreduce(&some, &[1 << rank]).unwrap(), [7]);
        (rank == 0).then(|| die_after(300));
        assert_names(&idle_error(&some), ErrorKind::PeerLost, 0, "rank 0 has died");
        assert_eq!(some.recover().unwrap().1, [1, 2]);
    });
}
