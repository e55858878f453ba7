//! What the tests of several crates share.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// Says that the calling test, or a part of it, cannot run here. `.ci/test` counts these lines.
pub fn skip(why: &str) {
    let line = format!("\nskipped {}: {why}\n", std::thread::current().name().unwrap_or("a_thread_of_a_test"));
    // The test harness would hide what `eprint!` writes.
    std::io::stderr().write_all(line.as_bytes()).expect("standard error is open");
}

/// The folder that has the command, the C libraries and the `examples`, which cargo does not build for every test.
pub fn built() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let test = std::env::current_exe().expect("a test is a file");
        let folder = test.ancestors().nth(2).expect("a test is in `deps`");
        let mut cargo = Command::new(env!("CARGO"));
        // These targets turn on the same features as the workspace's tests do, so nothing is built twice.
        cargo.args(["build", "--workspace", "--lib", "--examples", "--bin", "tutti", "--target-dir"]);
        cargo.arg(folder.parent().expect("a profile has a target folder"));
        // Cargo gives a test these. Build scripts watch them, so passing them on would rebuild most crates.
        for (name, _) in std::env::vars_os() {
            if ["CARGO_MANIFEST_", "CARGO_PKG_", "OUT_DIR"].iter().any(|it| name.to_string_lossy().starts_with(it)) {
                cargo.env_remove(name);
            }
        }
        let output = cargo.output().expect("cargo starts");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        folder.into()
    });
    &BUILT
}
