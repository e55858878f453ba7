//! Survivors make a new communicator and go on.

use tutti_runtime::{Communicator, ErrorKind};

use crate::faults::assert_names;
use crate::job::{FINISHED, allreduce, barrier, die, exit_codes, settings, threads};

#[test]
fn any_rank_may_be_the_one_that_died() {
    let codes = exit_codes(5, &[], |settings| {
        let mut comm = Communicator::from_env(&settings).unwrap();
        let own = comm.rank() as u32;
        for (round, victim) in [0, 2, 1, 0].into_iter().enumerate() {
            if comm.rank() == victim {
                die();
            }
            assert_names(&barrier(&comm).unwrap_err(), ErrorKind::PeerLost, victim, "has died");
            let rest = Vec::from_iter((0..comm.size()).filter(|&rank| rank != victim));
            let rank = rest.binary_search(&comm.rank()).unwrap();
            comm = match round % 2 {
                0 => comm.shrink(&[victim]).unwrap(),
                _ => comm.recover().inspect(|(_, survivors)| assert_eq!(*survivors, rest)).unwrap().0,
            };
            assert_eq!((comm.rank(), comm.size()), (rank, rest.len()));
            assert!(
                allreduce(&comm, &[1 << own; 9000]).unwrap() == [[0b11110, 0b10110, 0b10010, 0b10000][round]; 9000]
            );
        }
    });
    assert_eq!(codes, [None, None, None, None, Some(FINISHED)]);
}

#[test]
fn a_healthy_parent_stays_usable_and_an_aborted_one_can_be_made_whole() {
    threads(3, &settings(&[]), |comm| {
        for _ in (0..2).filter(|_| comm.rank() != 1) {
            assert_eq!(allreduce(&comm.shrink(&[1, 1]).unwrap(), &[1]).unwrap(), [2]);
        }
        assert_eq!(allreduce(&comm, &[1]).unwrap(), [3]);
    });
    threads(3, &settings(&[]), |comm| {
        comm.abort();
        let whole = comm.shrink(&[]).unwrap();
        drop(comm);
        assert_eq!(allreduce(&whole, &[1]).unwrap(), [3]);
    });
}
