//! The API on GPU memory, on the mock driver.

use tutti_mock_cuda::{DIRECTORY, equip};

use crate::Program;

/// Runs a program that must succeed, and returns what it logged; nothing if the test must be skipped.
fn run(source: &str, variables: &[(&str, &str)]) -> Option<String> {
    let program = Program::linked_with(source, &[&format!("{DIRECTORY}/libcuda.so.1")]);
    let mut command = program.command();
    if !equip(&mut command) {
        return None;
    }
    command.env_remove("CUDA_VISIBLE_DEVICES").envs([("TUTTI_GPU_MEMORY", "1"), ("TUTTI_GPU_CHANNELS", "4")]);
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{}\n{log}", output.status);
    Some(log)
}

#[test]
fn calls_on_cudas_memory_are_ordered_by_the_stream() {
    run(include_str!("../c/gpu_calls.c"), &[]).inspect(|log| assert_eq!(log, ""));
}

#[test]
fn faults_hold_the_stream_and_survivors_shrink() {
    let Some(log) = run(include_str!("../c/gpu_faults.c"), &[]) else { return };
    assert!(log.contains("tutti error: GPU calls of rank 0 fail: rank 2 has died"), "{log}");
}

#[test]
fn a_program_that_never_asks_gets_no_wrong_sum() {
    // On one GPU the processes wait at gates, and on two they spin.
    for gpus in ["0", "1"] {
        let variables = [("TUTTI_TIMEOUT", ""), ("TUTTI_STALL_WARNING", "0.3"), ("TEST_SECOND_GPU", gpus)];
        let Some(log) = run(include_str!("../c/gpu_unasked.c"), &variables) else { return };
        let expected = [
            "tutti warn: start-up has waited 300ms for rank 1 to join",
            "tutti warn: rank 0 has waited 300ms for rank 1 (",
            "tutti error: GPU calls of rank 0 fail: rank 1 has died",
            "tutti error: rank 0 ends its CUDA context, 1s after",
        ];
        assert!(expected.iter().all(|line| log.contains(line)), "{log}");
    }
}

#[test]
fn a_gpu_that_cannot_be_used_is_an_error_only_for_its_memory() {
    let log = run(include_str!("../c/gpu_absent.c"), &[("TUTTI_NVRTC_LIBRARY", "/nowhere/absent.so")]);
    log.inspect(|log| assert_eq!(log, ""));
}

#[test]
fn max_ctas_limits_the_blocks() {
    let source = r#"
        #include "gpu.h"
        int main(void) {
          ncclUniqueId id;
          ncclComm_t comm;
          ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
          use_gpu(0);
          OK(ncclGetUniqueId(&id));
          config.maxCTAs = 0;
          FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "maxCTAs");
          config.maxCTAs = 3;
          OK(ncclCommInitRankConfig(&comm, 1, id, 0, &config));
          OK(ncclCommDestroy(comm));
        }"#;
    run(source, &[("TUTTI_LOG", "info")]).inspect(|log| assert!(log.contains("up to 3 channels"), "{log}"));
}
