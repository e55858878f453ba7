//! `tutti bench`.

use std::process::Command;

use serde_json::{Value, json as value};
use tutti_plan::Collective;

use crate::{TUTTI, finish, json, printed, refused, tutti};

fn column<'a>(report: &'a Value, key: &str) -> Vec<&'a Value> {
    report["results"].as_array().unwrap().iter().map(|result| &result[key]).collect()
}

#[test]
fn the_table_has_the_columns_of_nccl_tests_and_the_algorithm() {
    let table = printed(tutti("bench allreduce -n 2 --iters 2").env("TUTTI_ALGORITHM", "ring"));
    let rows: Vec<Vec<_>> =
        table.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows.len(), 22);
    for (row, power) in rows.iter().zip(3..) {
        assert_eq!(row[..5], [&(1 << power).to_string(), &(1 << (power - 2)).to_string(), "f32", "sum", "-1"]);
        assert_eq!([row[8], row[12], row[13]], ["0", "0", "ring"]);
    }
    assert!(table.contains("# Out of bounds values : 0 OK\n# Avg bus bandwidth"));
}

#[test]
fn every_collective_checks_out_for_every_type_and_operation() {
    for name in Collective::ALL.map(Collective::name).into_iter().chain(["sendrecv"]) {
        let report = json(&mut tutti(&format!("bench {name} -n 3 -d all -o all -r 2 -b 100 -e 30k -f 300 --iters 1")));
        let (rows, wrong) = match Collective::named(name) {
            Some(Collective::Barrier) => (1, Value::Null),
            // Floats have no bitwise operations.
            Some(collective) if collective.reduces() => (2 * (14 * 11 - 6 * 3), value!(0)),
            _ => (2 * 14, value!(0)),
        };
        assert_eq!((column(&report, "time_us").len(), &report["wrong"]), (rows, &wrong), "{name}");
    }
}

#[test]
fn json_gives_sizes_roots_and_bandwidths() {
    let report = json(&mut tutti("bench gather -n 4 -r all -d half -b 0 -e 64 -f 8 --iters 3 -c 0 --library-buffers"));
    assert_eq!(value!(column(&report, "bytes")[..3]), value!([0, 8, 64]));
    assert_eq!(value!(column(&report, "root")), value!([0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]));
    let result = &report["results"][2];
    let [time, algorithm, bus] = ["time_us", "algbw_gb_s", "busbw_gb_s"].map(|key| result[key].as_f64().unwrap());
    assert!((algorithm * time - 0.064).abs() < 1e-9 && (bus / algorithm - 0.75).abs() < 1e-9);
    assert!(result["count"] == 8 && result["type"] == "f16" && result["wrong"].is_null() && report["wrong"].is_null());
    assert!(result["in_place"]["time_us"].is_f64());
}

#[test]
fn without_a_number_of_ranks_it_joins_the_job_in_its_environment() {
    let bench = "bench allgather -b 1M -e 1M --iters 1";
    assert_eq!(json(tutti("run -n 3").arg(TUTTI).args(bench.split(' ')))["ranks"], 3);
    assert_eq!(json(&mut tutti(bench))["ranks"], 1);
}

#[test]
fn a_wrong_result_fails_the_command() {
    // Both make the same calls, but rank 1 has no fresh data for the second one, which rank 0 checks.
    let script = r#"exec "$0" bench allreduce -b 4k -e 4k --iters 1 -c $((2 - TUTTI_RANK)) -w $TUTTI_RANK"#;
    let (code, table, errors) = finish(tutti("run -n 2 sh -c").args([script, TUTTI]));
    assert!(code == Some(1) && table.contains("FAILED") && errors.contains("were wrong"), "{table}{errors}");
}

#[test]
fn mistakes_are_reported_once() {
    refused(&mut tutti("bench alreduce -n 2"), "did you mean `allreduce`");
    refused(&mut tutti("bench allreduce -n 2 -o xor"), "needs an integer type");
    refused(&mut tutti("bench reduce -n 2 -r 2"), "-r is 2");
    refused(&mut tutti("bench allreduce -n 2 -b 2k -e 1k"), "-b is 2048");
    refused(&mut tutti("bench allreduce -n 2 -e lots"), "give a size");
    refused(&mut tutti("bench allreduce -n 2 -f 1"), "--stepfactor");
    refused(&mut tutti("bench allreduce -b 1000T"), "cannot allocate");
    refused(tutti("bench allreduce -n 2").env("TUTTI_COPY", "fast"), "TUTTI_COPY");
}

#[test]
fn every_type_and_operation_checks_out_across_hosts() {
    let script = format!(
        "TUTTI_HOST_ID=$((TUTTI_RANK % 3)) exec '{}' bench allreduce -b 28k -e 28k -d all -o all --iters 1 -w 0",
        crate::TUTTI
    );
    let table = printed(tutti("run -n 7 sh -c").arg(script));
    assert!(table.contains("f8e5m2") && table.contains("Out of bounds values : 0 OK"), "{table}");
}

/// The command, on the mock driver. Its GPUs have an H100's blocks and slots.
fn on_gpus(words: &str) -> Command {
    let mut command = tutti(&format!("bench {words} --device cuda --iters 1 -w 0"));
    assert!(tutti_mock_cuda::equip(&mut command));
    command
}

#[test]
fn two_gpus_print_a_checked_table_from_the_compiled_kernel() {
    if tutti_mock_cuda::compiler_settings().is_some() {
        let table = printed(&mut on_gpus("allreduce -n 2 -e 16M -f 8"));
        assert!(table.contains("16777216") && table.contains("Out of bounds values : 0 OK"), "{table}");
    }
}

#[test]
fn on_gpus_results_are_checked_and_timed_beside_a_copy_and_an_empty_kernel() {
    if tutti_mock_cuda::compiler_settings().is_none() {
        return;
    }
    for words in ["allreduce -n 2 -o all", "reduce_scatter -n 3 --threads", "sendrecv -n 2", "alltoall -n 2 --threads"]
    {
        let report = json(&mut on_gpus(&format!("{words} -b 100 -e 30k -f 300")));
        assert!(report["device"] == "cuda" && report["wrong"] == 0, "{report}");
        for result in report["results"].as_array().unwrap() {
            for times in [result, &result["device_copy"], &result["empty_kernel"]] {
                assert!(times["time_us"].is_f64() && times["synchronized_us"].is_f64(), "{result}");
            }
        }
    }
    let table = printed(&mut on_gpus("allgather -n 2 --threads -b 1k -e 1k"));
    let widths: Vec<_> = table.lines().skip(3).take(3).map(|line| line.split_whitespace().count()).collect();
    assert!(widths == [20, 14, 19] && table.contains("0 OK"), "{table}");

    refused(&mut on_gpus("allgatherv -n 2"), "allgatherv does not run on GPUs");
    refused(&mut on_gpus("allreduce -n 2 -o minloc"), "minloc does not run on GPUs");
    refused(&mut on_gpus("allreduce -n 2 --library-buffers"), "host memory");
}

#[test]
fn ranks_may_be_threads_and_report_a_mistake_once() {
    let report = json(&mut tutti("bench allreduce -n 3 --threads -e 1k --iters 2"));
    assert!(report["ranks"] == 3 && report["threads"] == true && report["wrong"] == 0);
    refused(&mut tutti("bench reduce -n 3 --threads -r 3"), "-r is 3");
    // It lacks either the driver or, if there is one, a GPU.
    refused(tutti("bench allreduce -n 2 --threads --device cuda").env("CUDA_VISIBLE_DEVICES", ""), "GPU ");
}
