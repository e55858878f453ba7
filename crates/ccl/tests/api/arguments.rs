//! Wrong arguments, and ranks that fail.

use std::ops::Range;

use tutti_ccl::{Buffer, Call, ErrorKind, Located, Op, Result};

use crate::{job, settings};

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, text: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    assert!(error.to_string().contains(text), "{text:?} is not in {error}");
}

#[test]
fn a_wrong_argument_is_named_and_leaves_the_communicator_usable() {
    job(2, |comm| {
        let (rank, mut out) = (comm.rank(), [0_i32; 8]);
        refused(comm.allreduce(&[0; 3], &mut out, Op::Sum), "output has 8 elements, but allreduce on 2 ranks needs 3");
        refused(comm.allgather(&[0; 3], &mut out), "output has 8 elements, but allgather on 2 ranks needs 6");
        refused(comm.reduce_scatter(&[0; 3], &mut out, Op::Sum), "input has 3 elements");
        refused(comm.alltoall(&[0; 3], &mut out[..3]), "input has 3 elements, which 2 ranks cannot share");
        refused(comm.alltoall(&[0; 4], &mut out), "output has 8");
        refused(comm.allgather_in_place(&mut out[..3]), "data has 3 elements");
        refused(comm.gather_in_place(&mut out[..3], 0), "data has 3 elements");
        refused(comm.gather(&[0], &mut [], rank), "output has 0");
        refused(comm.scatter(&[], &mut out, rank), "input has 0");
        refused(comm.broadcast(&[], &mut out, rank), "has 8");
        refused(comm.broadcast(&[], &mut out, 2), "root is 2");
        refused(comm.reduce_in_place(&mut out, Op::Sum, 1 << 32), "root is 4294967296");
        refused(comm.send(&out, 2, 0), "rank 2");
        refused(comm.receive(&mut out, 2, 0), "rank 2");

        refused(comm.allreduce_in_place(&mut [0.0_f32], Op::Xor), "xor needs an integer type");
        refused(comm.allreduce_in_place(&mut out, Op::MinLoc), "op minloc needs Located");
        refused(comm.allreduce_in_place(&mut [Located::<u8>::default()], Op::Max), "op is max");

        refused(comm.allgatherv(&[0], &mut out, &[1]), "blocks has 1 entries");
        refused(comm.allgatherv(&[0], &mut out, &[1, 1]), "output has 8 elements, but blocks adds up to 2");
        refused(comm.allgatherv(&[0], &mut out, &[4, 4]), &format!("input has 1 elements, but blocks[{rank}] has 4"));
        refused(comm.allgatherv_in_place(&mut out, &[usize::MAX, 9]), "data has 8");
        refused(comm.allgatherv(&[0], &mut out, &[0..1, 8..9]), "reaches to 9");
        refused(comm.allgatherv(&[0; 2], &mut out, &[0..2, 1..3]), "overlap");
        refused(comm.reduce_scatterv_in_place(&mut out, &[0..2, 1..3], Op::Sum), "overlap");
        refused(comm.scatterv(&[0; 4], &mut out, &[0..1, Range { start: 3, end: 2 }], 0), "ends before it starts");
        refused(comm.alltoallv(&[0; 2], &[1, 1], &mut out, &[4, 3]), "output_blocks adds up to 7");
        refused(comm.alltoallv(&[0; 2], &[1, 1], &mut out, &[4, 4]), "sends itself");

        // One wrong call keeps the whole group from starting.
        let mut unsent = [1];
        let calls = [Call::allreduce_in_place(&mut unsent, Op::Sum), Call::send(&[0], 9, 0)];
        refused(tutti_ccl::group(calls.map(|call| (comm, call))), "rank 9");
        refused(tutti_ccl::scope(|scope| scope.start(comm, Call::allgather(&[0], &mut out))), "output has 8");
        refused(comm.start(vec![0; 3], |data| Call::alltoall_in_place(data)), "data has 3");

        comm.allgather(&[rank as i32 + 1; 4], &mut out)?;
        assert_eq!((out, unsent), ([1, 1, 1, 1, 2, 2, 2, 2], [1]));
        assert!(comm.error().is_none());
        Ok(())
    });
    refused(tutti_ccl::threads(0, &settings(), |_| Ok(())), "size");
    refused(Buffer::<f64>::new(usize::MAX / 4), "len");
    assert!(Buffer::<f64>::new(0).unwrap().is_empty());
}

#[test]
fn threads_report_the_rank_that_failed_first_and_not_its_echoes() {
    let outcome = tutti_ccl::threads(3, &settings(), |comm| match comm.rank() {
        2 => comm.broadcast_in_place(&mut [0], 7),
        _ => comm.barrier(),
    });
    refused(outcome, "root is 7");

    let panic = std::panic::catch_unwind(|| {
        tutti_ccl::threads(3, &settings(), |comm| {
            if comm.rank() == 1 {
                panic!("the cause")
            }
            comm.barrier().unwrap();
            Ok(())
        })
    });
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"the cause"));
}

#[test]
fn ranks_that_disagree_get_a_mismatch() {
    let outcome =
        tutti_ccl::threads(2, &settings(), |comm| comm.allreduce_in_place(&mut vec![0; 1 + comm.rank()], Op::Sum));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Mismatch);
}
