//! Schedule files in a job.

use tempfile::NamedTempFile;
use tutti_plan::{ALGORITHMS, Algorithm, Task, file};
use tutti_runtime::Collective::{self, *};
use tutti_runtime::{Call, Communicator, DataType, ErrorKind, UniqueId};

use crate::collectives::cases;
use crate::job::{call, each, placed, run, settings};
use crate::reference::{Case, draw};

fn saved(text: &str) -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let path = file.path().to_str().unwrap().to_owned();
    (file, path)
}

fn written(name: &str, collective: Collective, ranks: u32, root: u32) -> (NamedTempFile, String) {
    let algorithm = Algorithm::named(name).unwrap();
    saved(&file::write(&Task { collective, ranks, rank: 0, root }, |task| algorithm.schedule(task)).unwrap())
}

fn chosen(comm: &Communicator, collective: Collective, data_type: DataType, root: usize) -> String {
    comm.algorithm(&Call { data_type, root, ..call(collective, 100, &[], &mut []) }).unwrap()
}

/// The bits of an allreduce of floats whose sum depends on the order.
fn sum_bits(comm: &Communicator, data_type: DataType, count: usize) -> Vec<u32> {
    let number = |at| (draw([1, comm.rank() as u64, at as u64]) as u32 & 0x83ff_83ff) | 0x3c00_3c00;
    let input = Vec::from_iter((0..count).map(number));
    let mut output = vec![0; count];
    run(comm, &Call { data_type, ..call(Allreduce, count, &input, &mut output) }).unwrap();
    output
}

#[test]
fn a_built_in_algorithm_gives_the_same_bits_from_a_file() {
    let mut different = Vec::new();
    for algorithm in ALGORITHMS.iter().filter(|algorithm| algorithm.supports(Allreduce)) {
        let (_file, path) = written(algorithm.name(), Allreduce, 5, 0);
        let settings_and_names =
            [(("algorithm", algorithm.name()), algorithm.to_string()), (("schedules", &path), format!("file:{path}"))];
        let [built_in, from_file] = settings_and_names.map(|(pair, name)| {
            placed(&[0; 5], &settings(&[pair]), |comm| {
                assert_eq!(chosen(&comm, Allreduce, DataType::F32, 0), name);
                [DataType::F32, DataType::Bf16].map(|it| [30, 300_001].map(|count| sum_bits(&comm, it, count)))
            })
        });
        assert!(built_in == from_file, "{algorithm}");
        if !different.contains(&built_in) {
            different.push(built_in);
        }
    }
    assert!(different.len() > 3, "these inputs do not tell the algorithms apart");
}

/// Three ranks, each of whose blocks has three parts. Those go one at a time, straight to the rank that needs them.
fn in_parts(collective: Collective) -> String {
    let mut text = format!("version 1\ncollective {collective}\nranks 3\nchunks 9\n");
    for rank in 0..3 {
        text += &format!("rank {rank}\n");
        let [next, last] = [(rank + 1) % 3, (rank + 2) % 3];
        for part in [2, 0, 1] {
            let [own, of_next, of_last] = [rank, next, last].map(|owner| owner * 3 + part);
            text += &match collective {
                Allgather => format!(
                    "round\nchunk {own}: input -> output, ranks {next},{last}\n\
                     chunk {of_next}: rank {next} -> output\nchunk {of_last}: rank {last} -> output\n"
                ),
                ReduceScatter => format!(
                    "round\nchunk {of_next}: input -> rank {next} (raw)\nchunk {of_last}: input -> rank {last} (raw)\n\
                     chunk {own}: ranks {next},{last} (raw) + input -> output\n"
                ),
                _ => format!(
                    "round\nchunk {of_next}: input -> rank {next}\nchunk {of_last}: input -> rank {last}\n\
                     chunk {of_next}: rank {next} -> output\nchunk {own}: rank {last} -> scratch 0\n\
                     round\nchunk {own}: scratch 0 -> output as chunk {of_last}\nchunk {own}: input -> output\n"
                ),
            };
        }
    }
    text
}

#[test]
fn blocks_of_any_length_are_cut_into_parts() {
    let files = [Allgather, ReduceScatter, Alltoall].map(|collective| saved(&in_parts(collective)));
    let paths = files.each_ref().map(|(_, path)| path.as_str()).join(",");
    let cases = cases(3, vec![Allgather, Allgatherv, ReduceScatter, ReduceScatterv, Alltoall, Alltoallv], 90);
    for (hosts, segment) in [([0, 0, 0], "auto"), ([0, 1, 1], "36k")] {
        placed(&hosts, &settings(&[("schedules", &paths), ("segment", segment)]), |comm| {
            for (collective, (_, path)) in [Allgather, ReduceScatter, Alltoall].into_iter().zip(&files) {
                assert_eq!(chosen(&comm, collective, DataType::F32, 0), format!("file:{path}"));
            }
            cases.iter().for_each(|case| case.check(&comm));
        });
    }
}

#[test]
fn all_ranks_use_rank_0s_files_wherever_those_fit() {
    let (_ring, ring) = written("ring", Allreduce, 4, 0);
    let (_pair, pair) = written("two_shot", Allreduce, 2, 0);
    let (_chain, chain) = written("chain", Broadcast, 4, 3);
    let (_tree, tree) = written("knomial_tree", Reduce, 4, 0);
    let rule = format!("['reduce', 2, 2, 'any', 'any', 0, 'auto', 'file:{tree}']");
    let (_table, table) = saved(&format!("version = 2\nmachine = 'any'\nrules = [{rule}]"));
    let id = UniqueId::generate(&settings(&[])).unwrap();
    let cases = cases(5, vec![Allreduce, Broadcast, Reduce], 30);
    let first = format!("{pair}, {ring}, {chain}");
    each([first.as_str(), "", "/no/such/file", &pair].into_iter().enumerate(), |(rank, schedules)| {
        let host = ["a", "b"][rank / 2];
        let own = settings(&[("schedules", schedules), ("table", &table), ("host_id", host), ("log", "error")]);
        let comm = Communicator::join(&id, rank, 4, &own).unwrap();
        let file = |comm, collective, root| {
            chosen(comm, collective, DataType::F32, root).strip_prefix("file:").map(String::from)
        };
        assert_eq!(file(&comm, Allreduce, 0).as_ref(), Some(&ring));
        assert_eq!([3, 0].map(|root| file(&comm, Broadcast, root)), [Some(chain.clone()), None]);
        assert_eq!([0, 3].map(|root| file(&comm, Reduce, root)), [Some(tree.clone()), None]);
        for root in [0, 3] {
            cases.iter().for_each(|case| Case { root, ..*case }.check(&comm));
        }
        let half = comm.split(Some(rank as u32 % 2), 0).unwrap().unwrap();
        assert_eq!(file(&half, Allreduce, 0).as_ref(), Some(&pair));
    });
}

#[test]
fn the_reproducible_mode_passes_over_a_file_that_folds_in_another_order() {
    let (_ring, ring) = written("ring", Allreduce, 3, 0);
    let (_chain, chain) = written("ordered_chain", Allreduce, 3, 0);
    let settings = settings(&[("schedules", &format!("{ring},{chain}")), ("reproducible", "on")]);
    let names =
        placed(&[0; 3], &settings, |comm| [DataType::I32, DataType::F32].map(|it| chosen(&comm, Allreduce, it, 0)));
    assert_eq!(names[0], [ring, chain].map(|path| format!("file:{path}")));
}

#[test]
fn a_wrong_file_ends_start_up_on_every_rank() {
    let (_file, path) = saved(&in_parts(ReduceScatter).replacen(" + input", "", 1));
    let flaw =
        format!("{path}, line 9: rank 0, lane 0, round 0, step 2: leaves chunk 2 of the output without rank 0's");
    for (schedules, cause) in [(path.as_str(), flaw.as_str()), ("/no/such/file", "cannot read the schedule file")] {
        let id = UniqueId::generate_local(&settings(&[])).unwrap();
        let join = |rank| Communicator::join(&id, rank, 3, &settings(&[("schedules", schedules)])).err().unwrap();
        for error in each(0..3, join) {
            assert!(error.kind() == ErrorKind::Setting && error.to_string().contains(cause), "{error}");
        }
    }
}
