//! GPU buffers, on the mock driver.

use tutti_ccl::{Communicator, ErrorKind, Gpu, GpuCall, Op, Result, Settings};

fn job(ranks: usize, rank: impl Fn(&Communicator) -> Result<()> + Sync) {
    let Some(compiler) = tutti_mock_cuda::compiler_settings() else { return };
    tutti_mock_cuda::load();
    let _turn = tutti_mock_cuda::take_turn();
    let mut settings = Settings::load().unwrap();
    for (name, value) in compiler {
        settings.set(name, &value).unwrap();
    }
    settings.set("gpu_memory", "1").unwrap().set("timeout", "60").unwrap();
    tutti_ccl::threads(ranks, &settings, rank).unwrap();
}

#[test]
fn the_stream_stops_at_a_failed_call_until_the_program_asks() {
    job(2, |comm| {
        let gpu = Gpu::attach(comm, comm.rank())?;
        let mut data = gpu.upload(&[1_u32])?;
        if comm.rank() == 0 {
            gpu.allreduce_in_place(&mut data, Op::Sum)?;
        }
        let barrier = comm.barrier();
        // SAFETY: the stream lives as long as the GPU.
        let stream = unsafe { tutti_cuda::Stream::from_raw(gpu.stream()) };
        if comm.rank() == 1 {
            barrier?;
            comm.abort();
        } else {
            std::thread::sleep(std::time::Duration::from_millis(300));
            assert!(!stream.is_idle().unwrap());
            comm.abort();
            stream.synchronize().unwrap();
        }
        assert!(gpu.synchronize().is_err() && stream.is_idle().unwrap());
        Ok(())
    });
}

#[test]
fn every_call_gives_what_the_host_gives() {
    job(3, |comm| {
        let (rank, gpu) = (comm.rank(), Gpu::attach(comm, comm.rank() % 2)?);
        let whole: Vec<i32> = (0..300).map(|at| at * 7 + 1000 * rank as i32).collect();
        macro_rules! same {
            ($name:ident($input:expr, $room:expr $(, $rest:expr)*)) => {
                let (input, mut output, mut due) = (&whole[..$input], gpu.zeros($room)?, vec![0; $room]);
                gpu.$name(&gpu.upload(input)?, &mut output $(, $rest)*)?;
                let got = output.to_vec()?;
                comm.$name(input, &mut due $(, $rest)*)?;
                assert_eq!(got, due, stringify!($name));
            };
        }
        same!(allreduce(300, 300, Op::PremulSum(rank as i32)));
        same!(allreduce(0, 0, Op::Sum));
        same!(reduce(300, 300, Op::Max, 1));
        same!(allgather(100, 300));
        same!(reduce_scatter(300, 100, Op::Sum));
        same!(alltoall(300, 300));
        same!(gather(100, 300, 2));
        same!(scatter(300, 100, 2));
        same!(scan(300, 300, Op::Sum));
        let counts = [70, 0, 130];
        same!(allgatherv(counts[rank], 300, &[200..270, 0..0, 10..140]));
        same!(reduce_scatterv(200, counts[rank], &counts, Op::Average));
        same!(gatherv(counts[rank], 200, &counts, 1));
        same!(scatterv(200, counts[rank], &counts, 1));

        let (mut data, mut other) = (gpu.upload(&[rank as f32; 5])?, gpu.zeros(5)?);
        gpu.sendrecv(&data, (rank + 1) % 3, &mut other, (rank + 2) % 3)?;
        gpu.allreduce_in_place(&mut data, Op::Sum)?;
        gpu.broadcast_in_place(&mut other, 0)?;
        assert_eq!((data.to_vec()?, other.to_vec()?), (vec![3.0; 5], vec![2.0; 5]));
        match rank {
            0 => gpu.send(&other, 2)?,
            2 => gpu.receive(&mut data, 0)?,
            _ => {}
        }
        assert_eq!(data.to_vec()?, [if rank == 2 { 2.0 } else { 3.0 }; 5]);
        Ok(())
    });
}

#[test]
fn a_dropped_buffer_serves_the_next_one_after_its_calls() {
    job(2, |comm| {
        let gpu = Gpu::attach(comm, 0)?;
        let (input, mut sum) = (gpu.upload(&[4_u8; 1000])?, gpu.zeros(1000)?);
        let address = input.as_ptr();
        gpu.allreduce(&input, &mut sum, Op::Sum)?;
        drop(input);
        let next = gpu.zeros::<u8>(999)?;
        assert_eq!((next.as_ptr(), next.to_vec()?, sum.to_vec()?), (address, vec![0; 999], vec![8; 1000]));
        Ok(())
    });
}

#[test]
fn wrong_arguments_are_refused_and_a_mismatch_withholds_the_result() {
    job(2, |comm| {
        let (rank, gpu) = (comm.rank(), Gpu::attach(comm, 0)?);
        let stranger = Gpu::attach(&comm.split(Some(rank as u32), 0)?.unwrap(), 0)?;
        let (mut three, four) = (gpu.zeros::<u32>(3)?, gpu.zeros(4)?);
        let refusals = [
            (gpu.allreduce(&four, &mut three, Op::Sum), "output has 3 elements"),
            (stranger.allreduce_in_place(&mut three, Op::Sum), "another Gpu"),
            (gpu.allreduce_in_place(&mut three, Op::MinLoc), "Located"),
            (gpu.send(&four, rank), "itself"),
            (gpu.send(&four, 2), "rank 2"),
            (three.copy_from(&[1]), "data has 1 elements"),
            (gpu.zeros::<u32>(usize::MAX).map(drop), "more than memory"),
        ];
        for (outcome, text) in refusals {
            let error = outcome.unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(text), "{error}");
        }
        let outcome = gpu.allreduce_in_place(&mut three, [Op::Sum, Op::Max][rank]).and_then(|()| three.to_vec());
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Mismatch);
        Ok(())
    });
}

#[test]
fn a_group_is_queued_whole_or_not_at_all() {
    job(3, |comm| {
        let rank = comm.rank();
        let gpu = Gpu::attach(comm, rank)?;
        let counts = [rank, rank + 1, rank + 2];
        let mut swapped = gpu.upload(&vec![rank as u8; 3 * rank + 3])?;
        let mut sum = gpu.upload(&[1_u32])?;
        let mut received = gpu.zeros::<u64>(1)?;
        let sent = gpu.upload(&[rank as u64])?;

        let refusal = gpu.group([GpuCall::allreduce_in_place(&mut sum, Op::Sum), GpuCall::send(&sent, 3)]).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);
        gpu.group([
            GpuCall::receive(&mut received, (rank + 2) % 3),
            GpuCall::alltoallv_in_place(&mut swapped, &counts),
            GpuCall::allreduce_in_place(&mut sum, Op::Sum),
            GpuCall::send(&sent, (rank + 1) % 3),
        ])?;
        assert_eq!(swapped.to_vec()?, Vec::from_iter((0..3).flat_map(|peer| vec![peer as u8; counts[peer]])));
        assert_eq!((sum.to_vec()?, received.to_vec()?), (vec![3], vec![(rank as u64 + 2) % 3]));
        Ok(())
    });
}

#[test]
fn counts_that_differ_between_ranks_are_a_mismatch() {
    for is_pairwise in [false, true] {
        job(2, |comm| {
            let gpu = Gpu::attach(comm, comm.rank())?;
            let input = gpu.upload(&[1_u32; 4])?;
            let mut output = gpu.zeros(4)?;
            // The totals agree.
            let counts = if comm.rank() == 0 { [1, 3] } else { [3, 1] };
            let queued = match is_pairwise {
                true => {
                    gpu.alltoallv(&input, &[[1, 3], [2, 2]][comm.rank()], &mut output, &[[1, 3], [2, 2]][comm.rank()])
                }
                false => gpu.allgatherv_in_place(&mut output, &counts),
            };
            let error = queued.and_then(|()| gpu.synchronize()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            Ok(())
        });
    }
}
