//! Fits to nccl-tests' output, to tables and to steps, all made by the simulator itself.

use std::path::Path;

use tutti_sim::fit::{Measurements, Setup};
use tutti_sim::{Accuracy, Constants, Gpu, Operation, Options, Subject};

use crate::{h100, nccl, near, predict, refused};

/// Sizes and times of a call on two hosts, which takes so many times as long as predicted.
fn measured(operation: Operation, slower: f64) -> [(u64, f64); 4] {
    [12, 20, 28, 32].map(|power| (1 << power, slower * predict(&h100(2), nccl(""), operation, 1 << power).time_us))
}

/// The output of `all_reduce_perf` on two hosts that are half as slow again as predicted.
fn log() -> String {
    let mut text = String::from("# nThread 1 nGpus 1 minBytes 4096 maxBytes 4294967296\n# Using devices\n");
    for rank in 0..16 {
        let host = rank / 8;
        text +=
            &format!("#  Rank {rank} Group 0 Pid 7 on node{host} device {} [0x18] NVIDIA H100 80GB HBM3\n", rank % 8);
    }
    text += "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n";
    for (bytes, time_us) in measured(Operation::Allreduce, 1.5) {
        let rate = bytes as f64 / time_us / 1e3;
        let half = format!("{time_us:.3} {rate:.2} {:.2} 0", rate * 30.0 / 16.0);
        text += &format!("{bytes} {} float sum -1 {half} {half}\n", bytes / 4);
    }
    text + "# Avg bus bandwidth : 100\n"
}

/// Reads the first of some files, which stand in one folder.
fn read(files: &[(&str, &str)], setup: &Setup) -> tutti_sim::Result<Measurements> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    Measurements::read(&[folder.path().join(files[0].0)], setup, &[])
}

fn first_error(measured: &Measurements, constants: &Constants) -> f64 {
    measured.scores(constants).unwrap()[0].error
}

fn reread(constants: &Constants, file: &Path) -> Constants {
    std::fs::write(file, constants.to_toml()).unwrap();
    Constants::read(file).unwrap()
}

#[test]
fn a_log_gives_its_collective_and_its_cluster_however_it_was_saved() {
    let plain = log();
    let labelled = |label: &str| plain.lines().map(|line| format!("{label}{line}\n")).collect::<String>();
    let noisy = plain.replace("\n4096 ", "\nnode0:7:7 [0] NCCL INFO Connected all rings\n\n4096 ");
    for text in [plain.clone(), plain.replace('\n', "\r\n"), labelled(" 0: "), labelled("[1,0]<stdout>:"), noisy] {
        let scores = read(&[("run.log", &text)], &Setup::default()).unwrap().scores(&Constants::default()).unwrap();
        assert!(scores[0].cluster.as_ref().unwrap().starts_with("2 x 8 h100"), "{scores:?}");
        near(scores[0].error, 100.0 / 3.0, 1e-3);
    }
    assert_eq!(
        read(&[("run.log", &plain.repeat(2))], &Setup::default()).unwrap().scores(&Constants::default()).unwrap().len(),
        3
    );
}

#[test]
fn what_a_log_does_not_say_is_asked_for() {
    let bare: String = log().lines().filter(|line| !line.contains("Rank")).map(|line| format!("{line}\n")).collect();
    refused(read(&[("run.log", &bare)], &Setup::default()), "does not name its GPUs; give --gpu");
    let setup = Setup { gpu: Some(Gpu::H100), ..Setup::default() };
    near(first_error(&read(&[("run.log", &bare)], &setup).unwrap(), &Constants::default()), 100.0 / 3.0, 1e-3);
    let wrong = Setup { nodes: Some(4), gpus_per_node: Some(8), ..setup.clone() };
    refused(read(&[("run.log", &bare)], &wrong), "that of 16 ranks, not of 4 hosts of 8");
    refused(read(&[("run.log", "hello")], &setup), "there is no row of nccl-tests' output");
}

#[test]
fn a_fit_finds_a_slower_cluster_and_answers_name_its_file() {
    let measured = read(&[("run.log", &log())], &Setup::default()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let constants = reread(&measured.fit(&Constants::default(), |_, _| {}).unwrap(), &folder.path().join("mine.toml"));
    assert!(first_error(&measured, &constants) < 5.0);
    let options = Options { constants, ..nccl("") };
    let accuracy = |operation, gpus| Accuracy::of(&h100(2), &options, Subject::Call(operation, 1, gpus));
    let own = accuracy(Operation::Allreduce, 16);
    assert!(own.error_percent.is_none() && own.fit_error_percent.is_some() && own.lines[0].contains("mine.toml"));
    for other in [accuracy(Operation::Allgather, 16), accuracy(Operation::Allreduce, 8)] {
        assert_eq!((other.fit_error_percent, other.unchecked), (None, vec!["fit"]));
        assert_eq!(other.lines[1], "They were fitted to 1 table of allreduce on h100 over infiniband");
    }
}

#[test]
fn a_run_with_wrong_values_is_refused() {
    let counted = log().replacen(" 0\n", " 7\n", 1);
    for text in [counted, log() + "# Out of bounds values : 7 FAILED\n"] {
        refused(read(&[("run.log", &text)], &Setup::default()), "nccl-tests found wrong values");
    }
}

#[test]
fn a_gpu_with_other_links_is_not_silently_taken_for_the_usual_one() {
    let on =
        |name, gpu| read(&[("run.log", &log().replace("H100 80GB HBM3", name))], &Setup { gpu, ..Setup::default() });
    let is_noted = |name, gpu| on(name, gpu).unwrap().notes.iter().any(|note| note.contains("simulated as h100"));
    for card in ["H100 PCIe", "H100 NVL", "A100-PCIE-40GB"] {
        refused(on(card, None), "is a PCIe card");
        assert!(is_noted(card, Some(Gpu::H100)));
    }
    assert!(is_noted("H800", None) && !is_noted("H100 80GB HBM3", None));
    let steps = "model,layers,hidden,gpu,gpus,global_batch,seq,step_s\nm,4,4096,H100 PCIe,8,8,2048,1\n";
    refused(read(&[("steps.csv", steps)], &Setup::default()), "is a PCIe card");
}

#[test]
fn a_fit_names_the_constants_that_it_moved_far() {
    let rows = measured(Operation::Allgather, 3.0).map(|(bytes, time_us)| format!("{bytes},{time_us}\n"));
    let table = format!("bytes,time_us\n{}", rows.concat());
    let measured = read(&[("index.csv", INDEX), ("a.csv", &table)], &Setup::default()).unwrap();
    let built_in = Constants::default();
    assert!(measured.fit(&built_in, |_, _| {}).unwrap().large_changes(&built_in).unwrap().starts_with("the fit moved"));
    assert_eq!(built_in.large_changes(&built_in), None);
}

const INDEX: &str = "Name;collective;gpu;nodes;gpus_per_node\r\n \r\na;all_gather_perf;h100;2;8";

#[test]
fn a_table_is_read_as_a_spreadsheet_saves_it() {
    let rows = measured(Operation::Allgather, 1.5)
        .map(|(bytes, time_us)| format!("{bytes}.0;{time_us:.4}\r\n").replace('.', ","));
    let table = format!("Hall B, in May\r\n\r\nBytes;Time (µs)\r\n{}", rows.concat());
    let measured = read(&[("index.csv", INDEX), ("a.csv", &table)], &Setup::default()).unwrap();
    near(first_error(&measured, &Constants::default()), 100.0 / 3.0, 1e-3);
    let setup =
        Setup { operation: Some(Operation::Allgather), gpu: Some(Gpu::H100), nodes: Some(2), ..Setup::default() };
    near(first_error(&read(&[("a.csv", &table)], &setup).unwrap(), &Constants::default()), 100.0 / 3.0, 1e-3);
    refused(read(&[("a.csv", &table)], &Setup::default()), "a.csv: it does not name its collective; give --collective");
    let cut = read(&[("index.csv", INDEX), ("a.csv", "bytes,time_us\n1024,\n")], &Setup::default());
    refused(cut, "a.csv:2: the row has no time_us");
}

#[test]
fn a_fit_to_times_in_another_unit_is_refused() {
    for scale in [1e-3, 1e3] {
        let rows = measured(Operation::Allgather, scale).map(|(bytes, time_us)| format!("{bytes},{time_us}\n"));
        let table = format!("bytes,time_us\n{}", rows.concat());
        let measured = read(&[("index.csv", INDEX), ("a.csv", &table)], &Setup::default()).unwrap();
        refused(measured.fit(&Constants::default(), |_, _| {}), "Check the unit of the times");
    }
}

#[test]
fn steps_are_simulated_with_the_nics_that_are_given() {
    let text = "model,layers,hidden,gpu,gpus,global_batch,seq,step_s\nm,4,4096,H100,16,16,2048,1\n";
    let measured = read(&[("steps.csv", text)], &Setup { nic_gbit: Some(100.0), ..Setup::default() }).unwrap();
    assert!(measured.scores(&Constants::default()).unwrap()[0].cluster.as_ref().unwrap().contains("8 x 100 Gbit/s"));
}

#[test]
fn a_fit_to_steps_carries_over_to_a_model_that_it_did_not_see() {
    let steps = |times_s: [f64; 3]| {
        let row = |(hidden, step_s)| format!("m{hidden},4,{hidden},H100,8,2,16,4096,{step_s}\n");
        let rows: String = [4096, 6144, 8192].into_iter().zip(times_s).map(row).collect();
        let text = format!("model,layers,hidden,gpu,gpus,tp,global_batch,seq,step_s\n{rows}");
        read(&[("steps.csv", &text)], &Setup::default()).unwrap()
    };
    // Against a time of a millisecond, an error gives the prediction.
    let scores = steps([1e-3; 3]).scores(&Constants::default()).unwrap();
    let slower = steps([0, 1, 2].map(|at| 1.25 * 1e-3 * (1.0 + scores[at].error / 100.0)));
    near(first_error(&slower, &Constants::default()), 20.0, 1e-6);
    let held_out = slower.held_out_scores(&Constants::default(), |_, _| {}).unwrap();
    assert!(held_out.len() == 4 && held_out[3].error < 5.0, "{held_out:?}");
}
