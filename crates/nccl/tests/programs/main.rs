//! Compiles C programs against the header and the shared library, and runs them.

mod calls;
mod gpu;
mod preload;
mod variables;

use std::path::Path;
use std::process::Command;

use tutti_test_support::built;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const MANUAL: &str = include_str!("../../../../docs/nccl.md");

/// Runs a command that must succeed, and returns what it printed.
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A command with nothing of the tester's environment, and no GPU.
fn isolated(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.envs([("TUTTI_TIMEOUT", "60"), ("TUTTI_INTERFACES", "lo"), ("CUDA_VISIBLE_DEVICES", "")]);
    command
}

/// A C program, linked as the manual says.
struct Program(tempfile::TempDir);

impl Program {
    fn new(source: &str) -> Self {
        Self::linked_with(source, &[])
    }

    fn linked_with(source: &str, libraries: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("test.c");
        std::fs::write(&file, source).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-Iinclude", "-Itests/c"]).current_dir(CRATE);
        compiler.arg(file).arg("-o").arg(folder.path().join("test")).arg("-L").arg(built()).arg("-ltutti_nccl");
        succeed(compiler.args(libraries).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(built()));
        Self(folder)
    }

    fn command(&self) -> Command {
        isolated(self.0.path().join("test"))
    }
}
