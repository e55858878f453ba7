//! GPUs and their contexts. A context's handle is its GPU's number on the machine, plus one.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::status::{self, *};
use super::{Out, answer, export};
use crate::gpu::{GPUS, MULTIPROCESSORS, gpu, space};
use crate::variable;

/// The GPUs that the process sees, once it has started CUDA.
static VISIBLE: OnceLock<Vec<usize>> = OnceLock::new();

thread_local! {
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

pub fn version() -> c_int {
    variable("MOCK_CUDA_VERSION").unwrap_or(13020)
}

fn visible() -> Result<&'static Vec<usize>> {
    VISIBLE.get().filter(|visible| !visible.is_empty()).ok_or(NOT_INITIALIZED)
}

fn physical(ordinal: c_int) -> Result<usize> {
    visible()?.get(ordinal as usize).copied().ok_or(INVALID_DEVICE)
}

pub fn ordinal(gpu: usize) -> Result<c_int> {
    visible()?.iter().position(|&it| it == gpu).map(|at| at as c_int).ok_or(INVALID_DEVICE)
}

pub fn reaches(gpu: usize, other: usize) -> bool {
    gpu == other || (gpu != 3 && other != 3)
}

/// Fails once a kernel has broken the GPU's context.
pub fn check(gpu_index: usize) -> Result<()> {
    let failure = gpu(gpu_index).failure.load(Acquire);
    ensure(failure == 0, failure)
}

/// The calling thread's GPU.
pub fn current() -> Result<usize> {
    visible()?;
    let gpu = CONTEXT.get().checked_sub(1).ok_or(INVALID_CONTEXT)?;
    check(gpu).map(|()| gpu)
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: c_uint) -> c_int {
    let list = variable("CUDA_VISIBLE_DEVICES").unwrap_or("0,1,2,3".to_string());
    let gpus = || list.split(',').map_while(|it| it.parse().ok().filter(|&gpu| gpu < GPUS)).collect();
    export(|| ensure(!VISIBLE.get_or_init(gpus).is_empty(), NO_DEVICE))
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(out: Out<'_, c_int>) -> c_int {
    answer(out, || Ok(version()))
}

/// NVRTC asks any driver that it finds for a private table of functions. A table starts with its size, so this has
/// none.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(out: Out<'_, &usize>, _id: usize) -> c_int {
    answer(out, || Ok(&8))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: c_int, out: Out<'_, *const c_char>) -> c_int {
    answer(out, || status::name(status))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_status: c_int, out: Out<'_, *const c_char>) -> c_int {
    answer(out, || Ok(c"the mock refuses".as_ptr()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: Out<'_, c_int>) -> c_int {
    answer(out, || Ok(visible()?.len() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(out: Out<'_, c_int>, attribute: c_int, device: c_int) -> c_int {
    const MULTIPROCESSOR_COUNT: c_int = 16;
    const CAPABILITY_MAJOR: c_int = 75;
    answer(out, || {
        physical(device)?;
        Ok(match attribute {
            MULTIPROCESSOR_COUNT => MULTIPROCESSORS as c_int,
            CAPABILITY_MAJOR => 9,
            _ => 0,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetPCIBusId(out: Out<'_, [u8; 13]>, room: c_int, device: c_int) -> c_int {
    answer(out, || {
        ensure(room >= 13, INVALID_VALUE)?;
        Ok(*format!("BEEF:A{}:00.0\0", physical(device)?).as_bytes().as_array().expect("it has 13 bytes"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(out: Out<'_, [u8; 16]>, device: c_int) -> c_int {
    let mut host = DefaultHasher::new();
    variable::<String>("TUTTI_HOST_ID").hash(&mut host);
    answer(out, || Ok((u128::from(host.finish()) << 64 | physical(device)? as u128).to_le_bytes()))
}

/// Only NVLink has any of the attributes that are asked for.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetP2PAttribute(out: Out<'_, c_int>, _attribute: c_int, device: c_int, other: c_int) -> c_int {
    answer(out, || Ok((physical(device)? + physical(other)? == 1).into()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(out: Out<'_, usize>, device: c_int) -> c_int {
    answer(out, || Ok(physical(device)? + 1))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(out: Out<'_, usize>) -> c_int {
    answer(out, || visible().map(|_| CONTEXT.get()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> c_int {
    export(|| visible().map(|_| CONTEXT.set(context)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(out: Out<'_, c_int>) -> c_int {
    answer(out, || ordinal(current()?))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(other: usize, _flags: c_uint) -> c_int {
    export(|| {
        let gpu = current()?;
        ensure(reaches(gpu, other - 1), PEER_ACCESS_UNSUPPORTED)?;
        let bit = 1 << (other - 1);
        ensure(space::PEERS[gpu].fetch_or(bit, AcqRel) & bit == 0, PEER_ACCESS_ALREADY_ENABLED)
    })
}
