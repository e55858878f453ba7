//! Tuning tables in a job, and the reproducible mode.

use std::sync::Arc;

use tempfile::NamedTempFile;
use tutti_reduce::{bf16, f16};
use tutti_runtime::Collective::{self, *};
use tutti_runtime::{Blocks, Call, Communicator, DataType, ErrorKind, Meaning, Operation, UniqueId};

use crate::collectives::cases;
use crate::job::{call, each, placed, run, settings};

fn table(rules: &str) -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("version = 1\nmachine = 'any'\nrules = [\n{rules}]")).unwrap();
    let path = file.path().to_str().unwrap().to_owned();
    (file, path)
}

fn name(comm: &Communicator, collective: Collective, data_type: DataType, bytes: usize) -> String {
    comm.algorithm(&Call { data_type, ..call(collective, bytes / data_type.size(), &[], &mut []) }).unwrap()
}

const RULES: &str = "\
    ['allreduce', 2, 2, 'any', 'tcp', 0, 'auto', 'knomial_tree'],
    ['allreduce', 2, 2, 'any', 'tcp', '4k', '1k', 'columns(ring,two_shot,bruck)'],
    ['allreduce', 2, 2, 'any', 'any', '8k', 'auto', 'one_shot'],
    ['allreduce', 2, 2, 'any', 'tcp x2', '16k', 'auto', 'one_shot'],
    ['allreduce', 1, 2, 'any', 'shm', 0, 'auto', 'ring'],
    ['allgather', 2, 2, 'any', 'any', 0, '2k', 'columns(auto,bruck,ring)'],
    ['reduce_scatter', 2, 2, 'any', 'any', 0, '4k', 'ordered_chain'],
    ['alltoall', 2, 2, 'any', 'any', 0, '4k', 'bruck'],
    ['scan', 2, 2, 'any', 'any', 0, 'auto', 'leaders(chain,chain,chain,chain,chain)'],";

#[test]
fn rank_0s_table_holds_on_all_ranks_and_in_their_splits() {
    let ((_file, path), id) = (table(RULES), UniqueId::generate(&settings(&[])).unwrap());
    let mut cases = cases(7, vec![Allreduce, Allgatherv, Allgather, ReduceScatterv, Alltoallv, Scan], 60);
    cases.retain(|case| !case.data_type.is_float() && case.count <= 10_000);
    each([(0, path.as_str()), (1, "off"), (2, "/no/such/table"), (3, "auto")], |(rank, table)| {
        let own = settings(&[("table", table), ("host_id", ["a", "b"][rank / 2])]);
        let comm = Communicator::join(&id, rank, 4, &own).unwrap();
        let names = [0, 4092, 4096, 1 << 20].map(|bytes| name(&comm, Allreduce, DataType::F32, bytes));
        assert_eq!(
            names,
            ["knomial_tree", "knomial_tree", "columns(ring,two_shot,bruck)", "columns(ring,two_shot,bruck)"]
        );
        assert_eq!(comm.explain(&call(Allreduce, 4096, &[], &mut [])).unwrap().segments, 16);
        assert_eq!(name(&comm, Allgather, DataType::U8, 64), "columns(bruck,ring)");
        // That rule needs NUMA nodes.
        assert_eq!(name(&comm, Scan, DataType::F32, 64), "leaders(one_shot,one_shot,one_shot)");
        cases.iter().for_each(|case| case.check(&comm));
        let host = comm.split(Some(rank as u32 / 2), 0).unwrap().unwrap();
        assert_eq!(name(&host, Allreduce, DataType::F32, 64), "ring");
    });
}

#[test]
fn settings_outrank_the_table_and_narrow_floats_avoid_wide_rules() {
    let (_file, path) = table(&format!("{RULES}['allreduce', 1, 5, 'any', 'any', 0, 'auto', 'ring']"));
    let chosen = |hosts: &[usize], pairs: &[(&str, &str)], data_type| {
        let settings = settings(&[&[("table", path.as_str())], pairs].concat());
        placed(hosts, &settings, |comm| name(&comm, Allreduce, data_type, 1 << 24)).remove(0)
    };
    let across = |pair| chosen(&[0, 0, 1, 1], &[pair], DataType::F32);
    assert_eq!(across(("algorithm", "ring")), "ring");
    assert!(across(("network_algorithm", "rabenseifner")).contains("(one_shot,rabenseifner,"));
    assert!(!across(("hierarchy", "off")).contains('('));
    assert!(!across(("table", "off")).contains("bruck"));
    assert_eq!([DataType::F32, DataType::Bf16].map(|it| chosen(&[0; 5], &[], it)), ["ring", "two_shot"]);
}

#[test]
fn a_bad_table_ends_start_up_on_every_rank() {
    let (_file, path) = table("\n['allreduce', 1, 3, 'any', 'any', 0, 'auto', 'rnig'],");
    for (table, cause) in [(path.as_str(), format!("{path}, line 5: ")), ("/no/such/table", "does not exist".into())] {
        let id = UniqueId::generate_local(&settings(&[])).unwrap();
        for error in each(0..3, |rank| Communicator::join(&id, rank, 3, &settings(&[("table", table)])).err().unwrap())
        {
            assert!(error.kind() == ErrorKind::Setting && error.to_string().contains(&cause), "{error}");
        }
    }
}

const RANKS: usize = 6;

/// Of many magnitudes, so that another order of additions gives other bits. All four types hold them exactly.
fn value(rank: usize, index: usize) -> f64 {
    let random = ((rank + RANKS * (index % 1009)) as u64 + 1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(23)
        .wrapping_mul(0xbf58_476d_1ce4_e5b9);
    ((random >> 56) as f64 - 127.5).trunc() * 2f64.powi((random >> 40 & 15) as i32 - 7)
}

fn bits(data_type: DataType, value: f64) -> Vec<u8> {
    match data_type {
        DataType::F64 => (value / 3.0).to_ne_bytes().into(),
        DataType::F32 => (value as f32 / 3.0).to_ne_bytes().into(),
        DataType::F16 => f16::from_f64(value).to_ne_bytes().into(),
        _ => bf16::from_f64(value).to_ne_bytes().into(),
    }
}

/// What a loop over the first `ranks` ranks gives for one element.
fn serial(data_type: DataType, operation: Operation, ranks: usize, index: usize) -> Vec<u8> {
    macro_rules! fold {
        ($inputs:expr) => {
            match operation {
                Operation::Product => $inputs.reduce(|a, b| a * b).unwrap(),
                Operation::Average => $inputs.reduce(|a, b| a + b).unwrap() / ranks as f32,
                _ => $inputs.reduce(|a, b| a + b).unwrap(),
            }
        };
    }
    let inputs = (0..ranks).map(|rank| value(rank, index));
    match data_type {
        DataType::F64 => inputs.map(|it| it / 3.0).reduce(|a, b| a + b).unwrap().to_ne_bytes().into(),
        DataType::F32 => fold!(inputs.map(|it| it as f32 / 3.0)).to_ne_bytes().into(),
        DataType::F16 => f16::from_f32(fold!(inputs.map(|it| it as f32))).to_ne_bytes().into(),
        _ => bf16::from_f32(fold!(inputs.map(|it| it as f32))).to_ne_bytes().into(),
    }
}

/// The collectives whose result on this rank differs from a serial loop's.
fn strays(comm: &Communicator, data_type: DataType, operation: Operation, count: usize) -> Vec<Collective> {
    let (rank, root, size) = (comm.rank(), 2, data_type.size());
    let input: Vec<u8> = (0..count * RANKS).flat_map(|index| bits(data_type, value(rank, index))).collect();
    let differs = |&collective: &Collective| {
        let uneven = Vec::from_iter((0..RANKS).map(|owner| owner * count..owner * count + count / (1 + owner % 2)));
        let (ranks, own) = match collective {
            Reduce if rank != root => (0, 0..0),
            Scan => (rank + 1, 0..count),
            ExclusiveScan => (rank, 0..count * rank.min(1)),
            ReduceScatter => (RANKS, rank * count..(rank + 1) * count),
            ReduceScatterv => (RANKS, uneven[rank].clone()),
            _ => (RANKS, 0..count),
        };
        let mut output = vec![0u8; count * size];
        let blocks = collective.has_counts().then(|| Arc::new(Blocks { input: uneven, output: Vec::new() }));
        let (root, count) = (if collective.has_root() { root } else { 0 }, if blocks.is_some() { 0 } else { count });
        let (input, result) = (input.as_ptr(), output.as_mut_ptr());
        run(
            comm,
            &Call {
                has_private_counts: false,
                compression: tutti_runtime::WireFormat::Plain,
                residual: std::ptr::null_mut(),
                collective,
                data_type,
                meaning: Meaning::NUMBER,
                operation,
                scale: 0,
                root,
                count,
                input,
                output: result,
                blocks,
            },
        )
        .unwrap();
        own.zip(output.chunks(size)).any(|(index, found)| serial(data_type, operation, ranks, index) != found)
    };
    Collective::ALL.into_iter().filter(|collective| collective.reduces()).filter(differs).collect()
}

#[test]
fn reproducible_results_are_a_serial_loops_whatever_the_size_placement_transport_or_table() {
    let rule = |(collective, algorithm)| format!("['{collective}', 1, 6, 'any', 'any', 0, '2k', '{algorithm}'],\n");
    let rules = [("allreduce", "ring"), ("reduce", "ordered_chain"), ("reduce_scatter", "pairwise"), ("scan", "chain")];
    let (_file, path) = table(&rules.map(rule).concat());
    type Pairs<'a> = &'a [(&'a str, &'a str)];
    let jobs: [(&[usize], Pairs); 7] = [
        (&[0; RANKS], &[]),
        (&[0; RANKS], &[("table", &path)]),
        (&[0; RANKS], &[("transports", "tcp"), ("algorithm", "recursive_doubling")]),
        (&[0, 0, 0, 1, 1, 1], &[]),
        (&[0, 1, 0, 1, 2, 0], &[("network_algorithm", "ring"), ("segment", "4k")]),
        (&[0, 0, 1, 1, 1, 2], &[("algorithm", "ordered_chain"), ("segment", "16k")]),
        (&[0, 1, 1, 1, 1, 1], &[("algorithm", "two_shot"), ("kernels", "scalar")]),
    ];
    for (hosts, pairs) in jobs {
        placed(hosts, &settings(&[pairs, &[("reproducible", "on")]].concat()), |comm| {
            for (data_type, operation, count) in [
                (DataType::F32, Operation::Sum, 1),
                (DataType::F32, Operation::Sum, 40_001),
                (DataType::F32, Operation::Product, 300),
                (DataType::F64, Operation::Sum, 1000),
                (DataType::F16, Operation::Average, 700),
                (DataType::Bf16, Operation::Sum, 20_000),
            ] {
                assert_eq!(strays(&comm, data_type, operation, count), [], "{hosts:?} {pairs:?}: {count} {data_type}");
            }
        });
    }
    // Without the mode, these inputs do tell one order from another.
    let found = placed(&[0, 0, 0, 1, 1, 1], &settings(&[]), |comm| strays(&comm, DataType::F32, Operation::Sum, 1000));
    assert!(Collective::ALL.iter().filter(|it| it.reduces()).all(|it| found.concat().contains(it)), "{found:?}");
}

/// Has this thread take subnormals for zero and round toward zero, as a program may.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn flush_and_truncate() {
    // SAFETY: the thread is the test's own, and no memory access of the runtime's depends on a float's last bits.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("ldmxcsr [{}]", in(reg) &0xffc0_u32);
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("msr fpcr, {}", in(reg) 0b111_u64 << 22);
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn results_depend_on_neither_a_threads_floating_point_mode_nor_the_bits_of_a_nan() {
    // Subnormals, a sum that rounds up, two NaNs, and opposite infinities.
    let inputs: [[u32; 4]; 2] =
        [[3, 0x3f80_0000, 0xffc0_0123, 0x7f80_0000], [4, 0x33c0_0000, 0x7f80_0001, 0xff80_0000]];
    let sums = |mode: &str, algorithm: &str, repeats: usize| {
        placed(&[0, 0], &settings(&[("reproducible", mode), ("algorithm", algorithm)]), |comm| {
            if comm.rank() == 1 {
                flush_and_truncate();
            }
            let input = inputs[comm.rank()].repeat(repeats);
            let mut output = vec![0; input.len()];
            let sum = call(Allreduce, 4 * repeats, &input, &mut output);
            run(&comm, &Call { data_type: DataType::F32, ..sum }).unwrap();
            let keeps_its_mode = (std::hint::black_box(f32::MIN_POSITIVE) / 2.0).to_bits() == 0;
            assert_eq!(keeps_its_mode, comm.rank() == 1);
            output == [7, 0x3f80_0001, 0x7fc0_0000, 0x7fc0_0000].repeat(repeats)
        })
    };
    for algorithm in ["one_shot", "two_shot", "ordered_chain"] {
        for mode in ["on", "off"] {
            assert_eq!([1, 20_000].map(|repeats| sums(mode, algorithm, repeats)), [[true; 2]; 2], "{algorithm} {mode}");
        }
    }
}

#[test]
fn exact_operations_keep_their_hierarchies_in_the_reproducible_mode() {
    placed(&[0, 0, 1, 1], &settings(&[("reproducible", "on")]), |comm| {
        let is_layered = |data_type, operation| {
            comm.algorithm(&Call { data_type, operation, ..call(Allreduce, 1 << 20, &[], &mut []) })
                .unwrap()
                .contains('(')
        };
        assert!(is_layered(DataType::I32, Operation::Sum) && is_layered(DataType::F32, Operation::Max));
        assert!(!is_layered(DataType::F32, Operation::Sum));
    });
}
