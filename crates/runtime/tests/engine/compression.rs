//! Collectives that compress between hosts, with ranks as threads that claim to be on different hosts.

use std::ptr::null_mut;

use tutti_plan::ALGORITHMS;
use tutti_reduce::{bf16, f16};
use tutti_runtime::Collective::{self, *};
use tutti_runtime::WireFormat::{self, Int8, Lossless, Plain};
use tutti_runtime::{Call, Communicator, DataType, ErrorKind, Operation};

use crate::collectives::cases;
use crate::job::{barrier, placed, run, settings};
use crate::reference::draw;

const PLACEMENTS: [&[usize]; 5] = [&[0, 1], &[0, 1, 2, 3, 4], &[0, 1, 0, 1], &[0, 1, 1], &[0, 0, 1, 2, 2, 2, 3]];
const COLLECTIVES: [Collective; 5] = [Allreduce, ReduceScatter, Allgather, Broadcast, Alltoall];

/// A call whose buffers each have room for all blocks.
#[derive(Clone, Copy, Debug)]
struct Trial {
    collective: Collective,
    data_type: DataType,
    operation: Operation,
    count: usize,
    is_in_place: bool,
}

impl Trial {
    fn sum(collective: Collective, count: usize) -> Self {
        Self { collective, data_type: DataType::F32, operation: Operation::Sum, count, is_in_place: false }
    }

    fn elements(self, comm: &Communicator) -> usize {
        if self.collective.has_blocks() { self.count * comm.size() } else { self.count }
    }

    fn output(self, comm: &Communicator, input: &[u8], compression: WireFormat, residual: *mut f32) -> Vec<u8> {
        let mut output = if self.is_in_place { input.to_vec() } else { vec![0xa5; input.len()] };
        let block_bytes = self.count * self.data_type.size();
        let own = |only_own: Collective| if self.collective == only_own { comm.rank() * block_bytes } else { 0 };
        let base = output.as_mut_ptr();
        let source = if self.is_in_place { base.cast_const() } else { input.as_ptr() };
        let operation = if self.collective.reduces() { self.operation } else { Operation::Sum };
        let root = if self.collective.has_root() { comm.size() - 1 } else { 0 };
        let call = Call::new(self.collective, self.data_type, operation, self.count)
            .between(source.wrapping_add(own(Allgather)), base.wrapping_add(own(ReduceScatter)));
        run(comm, &Call { root, compression, residual, ..call }).unwrap_or_else(|error| panic!("{self:?}: {error}"));
        if self.collective == ReduceScatter { output[own(ReduceScatter)..][..block_bytes].to_vec() } else { output }
    }

    fn pack(self, values: &[f32]) -> Vec<u8> {
        let bytes = |&value: &f32| match self.data_type {
            DataType::F16 => f16::from_f32(value).to_ne_bytes().to_vec(),
            DataType::Bf16 => bf16::from_f32(value).to_ne_bytes().to_vec(),
            DataType::F64 => f64::from(value).to_ne_bytes().to_vec(),
            _ => value.to_ne_bytes().to_vec(),
        };
        values.iter().flat_map(bytes).collect()
    }

    fn unpack(self, bytes: &[u8]) -> Vec<f32> {
        match self.data_type {
            DataType::F16 => bytes.as_chunks().0.iter().map(|&it| f16::from_ne_bytes(it).to_f32()).collect(),
            DataType::Bf16 => bytes.as_chunks().0.iter().map(|&it| bf16::from_ne_bytes(it).to_f32()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&it| f32::from_ne_bytes(it)).collect(),
        }
    }

    fn values(self, comm: &Communicator, input: &[f32], compression: WireFormat) -> Vec<f32> {
        self.unpack(&self.output(comm, &self.pack(input), compression, null_mut()))
    }
}

/// Values from -1 to 1.
fn noise(rank: usize, count: usize) -> Vec<f32> {
    (0..count).map(|at| (draw([7, rank as u64, at as u64]) % 2001) as f32 / 1000.0 - 1.0).collect()
}

/// Every collective, with the types, operations, lengths and places taken in turn.
fn trials(types: &[DataType]) -> Vec<Trial> {
    let trial = |at: usize| Trial {
        collective: COLLECTIVES[at % 5],
        data_type: types[at / 5 % types.len()],
        operation: [Operation::Sum, Operation::Average][at / 15 % 2],
        count: [0, 1, 33, 2500, 4096, 40_001, 70_000][at % 7],
        is_in_place: at % 2 == 1,
    };
    (0..35).map(trial).collect()
}

#[test]
fn lossless_gives_the_plain_bits_for_any_input() {
    let check = |comm: Communicator, every: usize| {
        let all = trials(&[DataType::Bf16, DataType::F32, DataType::F16, DataType::F64]);
        for trial in all.into_iter().step_by(every) {
            let mut input = trial.pack(&noise(comm.rank(), trial.elements(&comm)));
            // Stretches of zeros, and of random bits with NaNs among them.
            for (at, byte) in input.iter_mut().enumerate() {
                *byte = [*byte, *byte, 0, draw([1, comm.rank() as u64, at as u64]) as u8][at / 3000 % 4];
            }
            let [plain, lossless] = [Plain, Lossless].map(|format| trial.output(&comm, &input, format, null_mut()));
            assert!(plain == lossless, "{trial:?}");
        }
    };
    for hosts in PLACEMENTS {
        placed(hosts, &settings(&[]), |comm| check(comm, 1));
    }
    // Flat schedules have steps with links of both kinds.
    for algorithm in ALGORITHMS {
        placed(&[0, 0, 1, 2, 2], &settings(&[("algorithm", algorithm.name())]), |comm| check(comm, 4));
    }
}

#[test]
fn the_setting_changes_no_result_of_any_collective() {
    let mut cases = cases(21, Collective::ALL.into(), 150);
    cases.retain(|case| case.data_type.widening() == 1 || case.operation != Operation::Sum);
    for hosts in [PLACEMENTS[1], PLACEMENTS[3]] {
        placed(hosts, &settings(&[("compression", "lossless")]), |comm| cases.iter().for_each(|it| it.check(&comm)));
    }
}

#[test]
fn int8_keeps_its_bound_and_gives_all_ranks_the_same_bits() {
    let all = trials(&[DataType::F32, DataType::Bf16, DataType::F16]);
    for hosts in PLACEMENTS {
        let results = placed(hosts, &settings(&[]), |comm| {
            let check = |&trial: &Trial| {
                let input = noise(comm.rank(), trial.elements(&comm));
                let [plain, quantised] = [Plain, Int8].map(|format| trial.values(&comm, &input, format));
                // The hosts' greatest magnitudes add up to at most this, which also bounds the result.
                let is_sum = trial.collective.reduces() && trial.operation == Operation::Sum;
                let greatest = if is_sum { comm.size() as f32 } else { 1.0 };
                let quantisations = if trial.collective == Allreduce { 2.0 } else { 1.0 };
                let rounding = if trial.data_type == DataType::F32 { 0.0 } else { 1.0 / 128.0 };
                let bound = quantisations * greatest * (1.0 / 250.0 + rounding);
                let error = plain.iter().zip(&quantised).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
                assert!(error <= bound && (error > 0.0 || trial.count < 100), "{trial:?} on {hosts:?}: {error}");
                assert!(quantised.iter().all(|value| value.is_finite()));
                // Whether a call is in place changes no bit.
                assert!(Trial { is_in_place: !trial.is_in_place, ..trial }.values(&comm, &input, Int8) == quantised);
                matches!(trial.collective, Allreduce | Allgather | Broadcast).then_some(quantised)
            };
            Vec::from_iter(all.iter().map(check))
        });
        assert!(results.iter().all(|own| *own == results[0]), "{hosts:?}");
    }
}

#[test]
fn a_long_broadcast_is_relayed_without_more_error() {
    let trial = Trial::sum(Broadcast, 3_000_001);
    let input = noise(0, trial.count);
    let results = placed(PLACEMENTS[1], &settings(&[]), |comm| trial.values(&comm, &input, Int8));
    assert!(results.iter().all(|own| *own == results[0]));
    assert!(results[0].iter().zip(input).all(|(got, exact)| (got - exact).abs() <= 1.0 / 250.0));
}

#[test]
fn nans_and_infinities_survive_int8_in_their_places() {
    for hosts in PLACEMENTS {
        placed(hosts, &settings(&[]), |comm| {
            for data_type in [DataType::F32, DataType::Bf16, DataType::F16] {
                let mut input = noise(comm.rank(), 5000);
                if comm.rank() == 1 {
                    (input[3], input[2600], input[4999]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
                }
                let sums = Trial { data_type, ..Trial::sum(Allreduce, 5000) }.values(&comm, &input, Int8);
                assert!(sums[3].is_nan() && sums[2600] == f32::INFINITY && sums[4999] == f32::NEG_INFINITY);
                assert_eq!(sums.iter().filter(|sum| !sum.is_finite()).count(), 3);
            }
        });
    }
}

#[test]
fn a_residual_keeps_the_error_of_many_calls_as_small_as_that_of_one() {
    const CALLS: usize = 40;
    for (hosts, operation) in PLACEMENTS.into_iter().zip([Operation::Sum, Operation::Average].into_iter().cycle()) {
        placed(hosts, &settings(&[("segment", "16k")]), |comm| {
            let trial = Trial { operation, ..Trial::sum(Allreduce, 20_003) };
            let input = noise(comm.rank(), trial.count);
            let exact = trial.values(&comm, &input, Plain);
            let packed = trial.pack(&input);
            let mut residual = vec![0.0; trial.count];
            let mut errors = vec![0.0; trial.count];
            for _ in 0..CALLS {
                let result = trial.unpack(&trial.output(&comm, &packed, Int8, residual.as_mut_ptr()));
                errors.iter_mut().zip(result).zip(&exact).for_each(|((error, got), exact)| *error += got - exact);
            }
            let greatest = if operation == Operation::Sum { comm.size() as f32 } else { 1.0 };
            assert!(errors.iter().all(|error| error.abs() <= 2.0 * greatest / 245.0), "{hosts:?}");
        });
    }
}

#[test]
fn on_one_host_int8_is_exact() {
    placed(&[0, 0, 0], &settings(&[]), |comm| {
        let [plain, int8] =
            [Plain, Int8].map(|it| Trial::sum(Allreduce, 9000).values(&comm, &noise(comm.rank(), 9000), it));
        assert_eq!(plain, int8);
    });
}

#[test]
fn ranks_that_ask_for_different_formats_get_a_mismatch() {
    placed(&[0, 1], &settings(&[]), |comm| {
        let mut values = vec![1.0_f32; 5000];
        let call = Call::allreduce(DataType::F32, Operation::Sum, &mut values);
        let error = run(&comm, &Call { compression: [Plain, Int8][comm.rank()], ..call }).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains("allreduce(5000 f32, sum, int8 compression)"), "{error}");
    });
}

#[test]
fn what_cannot_be_compressed_is_refused_with_the_cause() {
    let refusal = |comm: &Communicator, call: Call| {
        let error = run(comm, &call).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        barrier(comm).unwrap();
        error.to_string()
    };
    let call =
        |values: &mut [f32]| Call { compression: Int8, ..Call::allreduce(DataType::F32, Operation::Sum, values) };
    placed(&[0, 1], &settings(&[]), |comm| {
        let mut values = [0.0; 16];
        let int8 = call(&mut values[..8]);
        for (wrong, cause) in [
            (Call { data_type: DataType::F64, ..int8.clone() }, "is for f16, bf16 and f32, not f64"),
            (Call { data_type: DataType::I32, compression: Lossless, ..int8.clone() }, "is for floats, not i32"),
            (Call { operation: Operation::Max, ..int8.clone() }, "is for sums and averages, not max"),
            (Call { collective: Scan, ..int8.clone() }, "only for allreduce, reduce_scatter, allgather"),
            (Call { residual: int8.output.cast(), ..int8.clone() }, "the residual overlaps"),
            (
                Call { residual: int8.output.cast(), compression: Lossless, ..int8.clone() },
                "only for an allreduce with",
            ),
        ] {
            let text = refusal(&comm, wrong);
            assert!(text.contains(cause), "{text}");
        }
    });
    placed(&[0, 1], &settings(&[("reproducible", "true")]), |comm| {
        assert!(refusal(&comm, call(&mut [0.0; 8])).contains("`reproducible` setting"));
    });
}
