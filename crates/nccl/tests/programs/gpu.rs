//! The API on GPU memory, with the stand-in for CUDA.

use std::process::Command;

use tutti_stand_in::DIRECTORY;

use crate::{Program, succeed};

fn program(source: &str) -> Program {
    Program::linked_with(source, &[&format!("{DIRECTORY}/libcuda.so.1")])
}

fn with_gpus(program: &Program) -> Command {
    let mut command = program.command();
    command.envs([("LD_LIBRARY_PATH", DIRECTORY), ("TUTTI_GPU_MEMORY", "1")]);
    command.env("TUTTI_KERNEL_CACHE", env!("CARGO_TARGET_TMPDIR"));
    command
}

#[test]
fn calls_on_cudas_memory_are_ordered_by_the_stream() {
    assert_eq!(succeed(&mut with_gpus(&program(include_str!("../c/gpu_calls.c")))), "");
}

#[test]
fn faults_release_the_stream_and_survivors_shrink() {
    assert_eq!(succeed(&mut with_gpus(&program(include_str!("../c/gpu_faults.c")))), "");
}

#[test]
fn a_gpu_that_cannot_be_used_is_an_error_only_for_its_memory() {
    let (program, empty) = (program(include_str!("../c/gpu_absent.c")), tempfile::tempdir().unwrap());
    let mut command = with_gpus(&program);
    command.env("TUTTI_KERNEL_CACHE", empty.path()).env("TUTTI_NVRTC_LIBRARY", empty.path().join("absent.so"));
    assert_eq!(succeed(&mut command), "");
}
