//! Compiles C programs against the header and the shared library, and runs them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// The folder of the shared library. Cargo builds none for tests, since they cannot link to one.
static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    // These targets turn on the same features as the workspace's tests do, so the dependencies are not built again.
    succeed(
        Command::new(env!("CARGO")).args(["build", "--workspace", "--lib", "--examples", "--target-dir"]).arg(target),
    );
    target.join("debug")
});

fn succeed(command: &mut Command) -> String {
    let output = command.env("TUTTI_TIMEOUT", "60").env("TUTTI_INTERFACES", "lo").output().unwrap();
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs the program once for each list of arguments, and returns all that it printed.
fn run(source: &str, runs: &[&[&str]]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let (file, program) = (folder.path().join("test.c"), folder.path().join("test"));
    std::fs::write(&file, source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-Iinclude", "-Itests/c"]).current_dir(CRATE);
    succeed(compiler.arg(file).arg("-o").arg(&program).arg("-L").arg(&*LIBRARY).arg("-ltutti_nccl"));
    runs.iter().map(|run| succeed(Command::new(&program).args(*run).env("LD_LIBRARY_PATH", &*LIBRARY))).collect()
}

#[test]
fn every_collective_type_and_operation_is_right() {
    let runs: [&[&str]; 4] = [&["processes", "1"], &["processes", "2"], &["processes", "3"], &["threads", "4"]];
    assert_eq!(run(include_str!("c/collectives.c"), &runs), "");
}

#[test]
fn calls_in_a_group_progress_together() {
    assert_eq!(run(include_str!("c/groups.c"), &[&[]]), "");
}

#[test]
fn splits_in_a_group_keep_their_order() {
    assert_eq!(run(include_str!("c/splits.c"), &[&[]]), "");
}

#[test]
fn wrong_arguments_are_named_and_leave_the_communicator_usable() {
    assert_eq!(run(include_str!("c/arguments.c"), &[&[]]), "");
}

#[test]
fn faults_get_their_codes_and_name_the_rank() {
    assert_eq!(run(include_str!("c/faults.c"), &[&[]]), "");
}

#[test]
fn the_manuals_example_runs() {
    let manual = std::fs::read_to_string(format!("{CRATE}/../../docs/nccl.md")).unwrap();
    let example = manual.split("```c\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    assert_eq!(run(example, &[&[]]), "rank 1: 3\nrank 0: 3\n");
}

#[test]
fn the_library_exports_exactly_what_the_header_declares() {
    let header = include_str!("../include/nccl.h").lines();
    let declarations =
        header.filter_map(|line| line.strip_prefix("ncclResult_t ").or(line.strip_prefix("const char *")));
    let mut declared: Vec<_> = declarations.filter_map(|rest| rest.split('(').next()).collect();
    let symbols = succeed(Command::new("nm").args(["-D", "--defined-only"]).arg(LIBRARY.join("libtutti_nccl.so")));
    let mut exported: Vec<_> = symbols.lines().filter_map(|line| line.split(' ').next_back()).collect();
    declared.sort_unstable();
    exported.sort_unstable();
    assert_eq!(declared, exported);
}
