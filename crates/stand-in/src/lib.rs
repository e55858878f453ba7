//! A stand-in for CUDA's driver, NVRTC and NVML, for tests. It runs the GPU kernel's own source on the CPU.
//!
//! It shows four GPUs. NVLink joins 0 and 1, 2 reaches those two without it, and 3 reaches no other. It checks the
//! kernel's logic and the host's part, but not the GPU's memory model or its scheduling.

pub mod sysfs;

/// Holds `libcuda.so.1`, `libnvrtc.so.13` and `libnvidia-ml.so.1`. Give it to child processes as `LD_LIBRARY_PATH`.
pub const DIRECTORY: &str = env!("OUT_DIR");

/// Makes this process use the stand-in. It must come before the first use of CUDA.
pub fn load() {
    for name in ["libcuda.so.1", "libnvrtc.so.13", "libnvidia-ml.so.1"] {
        // SAFETY: the build script made these, and their initialisers only construct empty tables.
        std::mem::forget(unsafe { libloading::Library::new(format!("{DIRECTORY}/{name}")) }.expect("it was built"));
    }
}
