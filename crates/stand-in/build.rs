//! Builds the libraries, which is more than the `cc` crate does.

use std::process::Command;

fn main() {
    let out = std::env::var("OUT_DIR").expect("cargo sets it");
    println!("cargo::rerun-if-changed=cuda");
    println!("cargo::rerun-if-changed=../device/kernel");
    let libraries = [
        ("libcuda.so.1", &["cuda/driver.cpp", "cuda/grid.cpp"][..]),
        ("libnvrtc.so.13", &["cuda/nvrtc.cpp"]),
        ("libnvidia-ml.so.1", &["cuda/nvml.cpp"]),
    ];
    for (name, sources) in libraries {
        let status = Command::new("c++")
            .args(["-std=c++20", "-O1", "-Wall", "-Wextra", "-Wno-unknown-pragmas", "-shared", "-fPIC", "-pthread"])
            // Threads switch stacks by `longjmp`, and the kernel views its memory as many types.
            .args(["-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-strict-aliasing", "-ffp-contract=off", "-Icuda"])
            .args(sources)
            .args([format!("-Wl,-soname,{name}"), format!("-o{out}/{name}")])
            .status();
        assert!(status.expect("the tests need a C++ compiler").success(), "cannot build {name}");
    }
}
