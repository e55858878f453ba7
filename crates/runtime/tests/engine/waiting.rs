//! Whether a call waits for another rank never depends on how many calls came before it.

use std::time::Duration;

use tutti_runtime::{Call, Collective, Communicator, Drive, Work};

use crate::job::{Barrier, barrier, call, placed, processes, run, settings};
use crate::messages::{receive, send};

/// More than two trials of copy methods, and the rest between them, take for a call of any size.
const CALLS: usize = 1200;

#[test]
fn a_rank_that_only_sends_a_short_block_never_waits() {
    for (collective, sender) in [(Collective::Broadcast, 0), (Collective::Reduce, 1), (Collective::Gather, 1)] {
        // On one thread, so the sender's call ends only if it needs nothing of the receiver.
        let comms = placed(&[0, 0], &settings(&[("timeout", "5")]), |comm| comm);
        for count in [1 << 10, 16 << 10] {
            let (input, mut output) = (vec![1; count], vec![0; 2 * count]);
            for _ in 0..CALLS {
                for rank in [sender, 1 - sender] {
                    run(&comms[rank], &call(collective, count, &input, &mut output)).unwrap();
                }
            }
            assert_eq!(output[0], if collective == Collective::Reduce { 2 } else { 1 });
        }
    }
}

#[test]
fn a_long_broadcast_waits_for_all_ranks_under_every_copy_method() {
    let comms = placed(&[0; 3], &settings(&[]), |comm| comm);
    let (input, mut outputs) = (vec![1; 80 << 10], [(); 3].map(|()| vec![0; 80 << 10]));
    for _ in 0..40 {
        let mut start = |rank: usize| {
            let broadcast = call(Collective::Broadcast, input.len(), &input, &mut outputs[rank]);
            // SAFETY: the buffers outlive the loop below.
            unsafe { comms[rank].start(Work::Collective(broadcast), Drive::Caller) }.unwrap()
        };
        let mut requests = vec![start(0), start(1)];
        assert!((0..100).all(|_| requests.iter().all(|request| request.test().is_none())));
        requests.push(start(2));
        tutti_runtime::wait_all(&requests).unwrap();
    }
}

#[test]
fn small_sends_within_the_credit_do_not_wait_for_a_receiver_that_computes() {
    for hosts in [[0, 0], [0, 1]] {
        let sent = Barrier::new(2);
        placed(&hosts, &settings(&[]), |comm| {
            let lengths = (0..600).map(|at| if at % 100 == 0 { 4000 } else { at % 40 });
            for (at, len) in (0..).zip(lengths.clone()).filter(|_| comm.rank() == 0) {
                send(&comm, &vec![at; len], 1, 0).wait().unwrap();
            }
            sent.wait();
            // The sender is leaving meanwhile.
            for (at, len) in (0..).zip(lengths).filter(|_| comm.rank() == 1) {
                assert!(receive(&comm, 4000, Some(0), None).unwrap().2 == vec![at; len]);
            }
        });
    }
}

#[test]
fn credit_comes_back_however_long_ranks_trade_small_messages() {
    for hosts in [[0, 0], [0, 1]] {
        placed(&hosts, &settings(&[("timeout", "5")]), |comm| {
            for at in 0..1000 {
                send(&comm, &[at; 1024], 1 - comm.rank(), 0).wait().unwrap();
                assert_eq!(receive(&comm, 1024, None, None).unwrap().2[1023], at);
            }
        });
    }
}

#[test]
fn calls_go_on_when_the_kernel_stops_letting_ranks_read_each_other() {
    processes(3, &[("copy", "direct")], |settings| {
        let comm = Communicator::from_env(&settings).unwrap();
        barrier(&comm).unwrap();
        // SAFETY: they touch no memory. Nobody but root may read a process that is not dumpable.
        unsafe { (libc::setuid(65534), libc::prctl(libc::PR_SET_DUMPABLE, 0)) };
        barrier(&comm).unwrap();
        let input = Vec::from_iter(0..700_001);
        for root in [0, 1, 2, 0] {
            let mut output = vec![0; input.len()];
            run(&comm, &Call { root, ..call(Collective::Broadcast, input.len(), &input, &mut output) }).unwrap();
            let sent = send(&comm, &input, (comm.rank() + 1) % 3, 0);
            assert!(receive(&comm, input.len(), None, None).unwrap().2 == input && output == input);
            sent.wait_for(Duration::MAX).unwrap().unwrap();
        }
    });
}
