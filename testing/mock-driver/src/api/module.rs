//! Loading and launching kernels. The mock runs PTX alone, as a real driver does under `CUDA_FORCE_PTX_JIT`.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::capture::{Action, refuse_unsafe_call};
use super::queue::{Work, when_idle};
use super::status::*;
use super::stream::StreamHandle;
use super::{Out, answer, device, export, handle};
use crate::gpu::Launch;
use crate::ptx::{Entry, Module, WARP};
use crate::variable;

/// The shared memory that a kernel gets without asking, and the most that it can ask for.
const USUAL_SHARED_BYTES: u32 = 48 << 10;
const MOST_SHARED_BYTES: u32 = 227 << 10;

struct Loaded {
    module: Module,
    gpu: usize,
}

struct Function {
    loaded: &'static Loaded,
    entry: Entry,
    most_shared_bytes: AtomicU32,
}

/// The major version of the compiler that wrote `ptx`.
fn compiler_version(ptx: &str) -> Option<c_int> {
    ptx.split_once("Cuda compilation tools, release ")?.1.split_once('.')?.0.parse().ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(out: Out<'_, &Loaded>, image: *const c_char) -> c_int {
    answer(out, || {
        let gpu = device::current()?;
        refuse_unsafe_call()?;
        // SAFETY: PTX ends in a zero, and machine code has one in its first bytes.
        let image = unsafe { CStr::from_ptr(image) };
        ensure(!image.to_bytes().starts_with(b"\x7fELF"), NO_BINARY_FOR_GPU)?;
        let ptx = image.to_str().map_err(|_| INVALID_PTX)?;
        ensure(compiler_version(ptx).ok_or(INVALID_PTX)? <= device::version() / 1000, UNSUPPORTED_PTX_VERSION)?;
        let module = Module::parse(ptx, variable("MOCK_CUDA_DROP_FENCE")).map_err(|cause| {
            eprintln!("mock CUDA: cannot load the PTX: {cause}");
            INVALID_PTX
        })?;
        Ok(when_idle(Some(gpu), || handle(Loaded { module, gpu })))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    out: Out<'_, &Function>,
    loaded: &'static Loaded,
    name: *const c_char,
) -> c_int {
    answer(out, || {
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let entry = *loaded.module.entries.get(&*name).ok_or(NOT_FOUND)?;
        Ok(handle(Function { loaded, entry, most_shared_bytes: USUAL_SHARED_BYTES.into() }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: &Function, attribute: c_int, value: u32) -> c_int {
    const MAX_DYNAMIC_SHARED_BYTES: c_int = 8;
    let is_valid = attribute == MAX_DYNAMIC_SHARED_BYTES && value <= MOST_SHARED_BYTES;
    export(|| ensure(is_valid, INVALID_VALUE).map(|()| function.most_shared_bytes.store(value, Relaxed)))
}

/// A `CUlaunchConfig`, up to its attributes, none of which matters here.
#[repr(C)]
struct Config {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    stream: StreamHandle,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    config: &Config,
    function: &'static Function,
    arguments: &*const u8,
    _extra: usize,
) -> c_int {
    export(|| {
        let gpu = device::current()?;
        let stream = config.stream.get()?;
        ensure(function.loaded.gpu == gpu && stream.queue.gpu == gpu, INVALID_HANDLE)?;
        let ([blocks @ (1..), 1, 1], [threads @ (1..), 1, 1]) = (config.grid, config.block) else {
            return Err(INVALID_VALUE);
        };
        ensure(threads <= function.entry.max_threads && threads.is_multiple_of(WARP as u32), INVALID_VALUE)?;
        ensure(config.shared_bytes <= function.most_shared_bytes.load(Relaxed), INVALID_VALUE)?;
        // SAFETY: the caller gives the kernel's one argument.
        let argument = unsafe { std::slice::from_raw_parts(*arguments, function.entry.argument_bytes) }.to_vec();
        let module = &function.loaded.module;
        let shared_bytes = config.shared_bytes as usize;
        let launch = Launch { gpu, module, entry: function.entry, blocks, threads, shared_bytes, argument };
        stream.submit(Action::Work(Work::Kernel(launch)))
    })
}
