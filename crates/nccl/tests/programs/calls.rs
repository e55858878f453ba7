//! The API on host memory.

use crate::{MANUAL, Program, succeed};

fn passes(source: &str) {
    assert_eq!(succeed(&mut Program::new(source).command()), "");
}

fn passes_over_each_transport(source: &str) {
    let program = Program::new(source);
    for transports in ["shm,tcp", "tcp"] {
        assert_eq!(succeed(program.command().env("TUTTI_TRANSPORTS", transports)), "");
    }
}

#[test]
fn every_collective_type_and_operation_is_right() {
    let program = Program::new(include_str!("../c/collectives.c"));
    for arguments in [["processes", "1"], ["processes", "2"], ["processes", "3"], ["threads", "4"]] {
        assert_eq!(succeed(program.command().args(arguments)), "");
    }
}

#[test]
fn calls_in_a_group_progress_together() {
    passes(include_str!("../c/groups.c"));
}

#[test]
fn splits_in_a_group_keep_their_order() {
    passes(include_str!("../c/splits.c"));
}

#[test]
fn wrong_arguments_are_named_and_leave_the_communicator_usable() {
    passes(include_str!("../c/arguments.c"));
}

#[test]
fn options_windows_and_estimates_work_and_the_rest_is_refused() {
    passes(include_str!("../c/extras.c"));
}

#[test]
fn faults_get_their_codes_and_name_the_rank() {
    passes_over_each_transport(include_str!("../c/faults.c"));
}

#[test]
fn communicators_shrink_grow_and_start_without_blocking() {
    passes_over_each_transport(include_str!("../c/membership.c"));
}

#[test]
fn the_manuals_example_runs() {
    let example = MANUAL.split("```c\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    assert_eq!(succeed(&mut Program::new(example).command()), "rank 1: 3\nrank 0: 3\n");
}
