//! What tests need in order to run without a GPU: mocks of CUDA's driver and of NVML, and NVIDIA's real compiler.
//!
//! The driver is the crate `tutti-mock-driver`, whose first page says what it models.

pub mod sysfs;

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::Library;

/// Holds `libcuda.so.1` and `libnvidia-ml.so.1`. Give it to child processes as `LD_LIBRARY_PATH`.
pub const DIRECTORY: &str = env!("OUT_DIR");

static LIBRARIES: LazyLock<[Library; 2]> = LazyLock::new(|| {
    // SAFETY: the build script made these, and they have no initialisers of their own.
    let open = |name| unsafe { Library::new(format!("{DIRECTORY}/{name}")) }.expect("it was built");
    ["libcuda.so.1", "libnvidia-ml.so.1"].map(open)
});

/// Makes this process use the mocks. It must come before the first use of CUDA.
pub fn load() {
    LazyLock::force(&LIBRARIES);
}

/// Keeps this process's other tests off the GPUs. Freeing memory waits for all of a process's kernels, and blocks that
/// spin must all fit their GPU.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file of NVIDIA's wheels, which `.ci/cuda` installs. Without them it says that the calling test is skipped.
pub fn nvidia_file(path: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("TUTTI_TEST_CUDA");
    if folder.is_none() {
        tutti_test_support::skip("TUTTI_TEST_CUDA is not set");
    }
    Some(PathBuf::from(folder?).join(path))
}

/// The settings under which NVRTC compiles the kernel, once for all tests; nothing if the test must be skipped.
pub fn compiler_settings() -> Option<[(&'static str, String); 2]> {
    let nvrtc = nvidia_file("cu13/lib/libnvrtc.so.13")?;
    Some([("nvrtc_library", nvrtc.display().to_string()), ("kernel_cache", format!("{DIRECTORY}/kernels"))])
}

/// Gives a child process the mocks and those settings. Returns false if the test must be skipped.
#[must_use]
pub fn equip(command: &mut Command) -> bool {
    let Some(settings) = compiler_settings() else { return false };
    command.env("LD_LIBRARY_PATH", DIRECTORY);
    command.envs(settings.map(|(name, value)| (format!("TUTTI_{}", name.to_uppercase()), value)));
    true
}

/// # Safety
/// `T` must be the type of the driver's function of that name.
unsafe fn hook<T: Copy>(name: &str) -> T {
    // SAFETY: passed on from the caller. The library is never unloaded.
    *unsafe { LIBRARIES[0].get::<T>(name) }.expect("the mock exports it")
}

/// Halts any kernel that is about to load from `address`, as a page fault would. Null lets it go on.
pub fn pause_at(address: *const u8) {
    // SAFETY: that is its type.
    (unsafe { hook::<extern "C" fn(usize)>("mockPauseAt") })(address.addr());
}

/// Whether a kernel has been halted there.
pub fn is_paused() -> bool {
    // SAFETY: that is its type.
    (unsafe { hook::<extern "C" fn() -> bool>("mockIsPaused") })()
}

/// The nodes of the graph that this thread captured last, each with the numbers of those that it waits for, as in
/// `wait[] kernel[0]`.
pub fn last_graph() -> String {
    // SAFETY: that is its type, and the text stays until this thread's next capture.
    unsafe { CStr::from_ptr(hook::<extern "C" fn() -> *const c_char>("mockLastGraph")()) }.to_string_lossy().into()
}
