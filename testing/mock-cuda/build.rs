//! Builds the two shared libraries. Cargo cannot yet give a test the path of a dependency's.

use std::process::Command;

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    assert!(status.success(), "{command:?} failed");
}

fn main() {
    let out = std::env::var("OUT_DIR").expect("cargo sets it");
    println!("cargo::rerun-if-changed=nvml.cpp");
    println!("cargo::rerun-if-changed=../mock-driver/src");
    run(Command::new(std::env::var("RUSTC").expect("cargo sets it"))
        .args(["../mock-driver/src/lib.rs", "--crate-name=mock_driver", "--crate-type=cdylib", "--edition=2024"])
        .args(["-Copt-level=3", "-Ctarget-cpu=native", "-Cpanic=abort", "-Clink-arg=-Wl,-soname,libcuda.so.1"])
        .arg(format!("-o{out}/libcuda.so.1")));
    run(Command::new("c++")
        .args(["-std=c++17", "-Wall", "-Wextra", "-shared", "-fPIC", "nvml.cpp", "-Wl,-soname,libnvidia-ml.so.1"])
        .arg(format!("-o{out}/libnvidia-ml.so.1")));
}
