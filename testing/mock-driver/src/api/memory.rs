//! Allocating, sharing and copying memory.
//!
//! Each allocation is a file in memory, which other processes can open. Device memory has two ranges of addresses: one
//! that the program gets and the CPU cannot touch, and one that holds the contents.

use std::ffi::{c_char, c_int, c_uint};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};

use super::capture::{Action, refuse_unsafe_call};
use super::queue::{Work, when_idle};
use super::status::*;
use super::stream::StreamHandle;
use super::{Out, answer, device, export};
use crate::gpu::space::{self, Kind, REGIONS, Region};
use crate::{lock, variable};

const GPU_BYTES: u64 = 80 << 30;

unsafe extern "C" {
    safe fn memfd_create(name: &c_char, flags: c_uint) -> c_int;
    fn mmap(start: u64, bytes: u64, protection: c_int, flags: c_int, file: c_int, offset: i64) -> u64;
    fn munmap(start: u64, bytes: u64) -> c_int;
}

fn map(file: File, bytes: u64, kind: Kind, gpu: usize) -> Result<Region> {
    const SHARED: c_int = 1;
    const NO_ACCESS: c_int = 0;
    const READ_WRITE: c_int = 3;
    // SAFETY: the kernel picks a free range.
    let mapping = |protection| unsafe { mmap(0, bytes, protection, SHARED, file.as_raw_fd(), 0) };
    let contents = mapping(READ_WRITE);
    let start = if matches!(kind, Kind::Device | Kind::Imported) { mapping(NO_ACCESS) } else { contents };
    ensure(contents != u64::MAX && start != u64::MAX, OUT_OF_MEMORY)?;
    let region = Region { start, bytes, contents, kind, gpu, file: file.into_raw_fd() };
    lock(&REGIONS).insert(start, region);
    Ok(region)
}

fn allocate(bytes: u64, kind: Kind) -> Result<u64> {
    const CLOSE_ON_EXEC: c_uint = 1;
    let gpu = device::current()?;
    refuse_unsafe_call()?;
    ensure(bytes > 0, INVALID_VALUE)?;
    ensure(bytes <= GPU_BYTES, OUT_OF_MEMORY)?;
    if variable::<String>("MOCK_CUDA_ALLOCATION_WAITS").is_some() {
        when_idle(None, || ());
    }
    let descriptor = memfd_create(&0, CLOSE_ON_EXEC);
    ensure(descriptor >= 0, OUT_OF_MEMORY)?;
    // SAFETY: the descriptor is new.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.set_len(bytes).map_err(|_| OUT_OF_MEMORY)?;
    let region = map(file, bytes, kind, gpu)?;
    // CUDA promises no zeros.
    Work::Fill { to: region.contents as usize, byte: 0xcd, bytes: bytes.min(4096) as usize }.run(gpu);
    Ok(region.start)
}

fn release(start: u64, kinds: &[Kind]) -> Result<()> {
    device::current()?;
    refuse_unsafe_call()?;
    let region = space::find(start).filter(|it| it.start == start && kinds.contains(&it.kind)).ok_or(INVALID_VALUE)?;
    // Every GPU may be using host memory.
    let users = matches!(region.kind, Kind::Device | Kind::Imported).then_some(region.gpu);
    when_idle(users, || {
        lock(&REGIONS).remove(&start);
        if region.kind == Kind::Registered {
            return;
        }
        // SAFETY: the region owned the descriptor and both mappings.
        let file = unsafe {
            munmap(region.start, region.bytes);
            if region.contents != region.start {
                munmap(region.contents, region.bytes);
            }
            File::from_raw_fd(region.file)
        };
        // Importers hold a shared lock. CUDA leaves the behaviour undefined.
        assert!(region.kind != Kind::Device || file.try_lock().is_ok(), "exported memory was freed while it was open");
    });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: Out<'_, u64>, bytes: u64) -> c_int {
    answer(out, || allocate(bytes, Kind::Device))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(out: Out<'_, u64>, bytes: u64, _flags: c_uint) -> c_int {
    answer(out, || allocate(bytes, Kind::Managed))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(out: Out<'_, u64>, bytes: u64, _flags: c_uint) -> c_int {
    answer(out, || allocate(bytes, Kind::Pinned))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(start: u64, bytes: u64, _flags: c_uint) -> c_int {
    export(|| {
        let gpu = device::current()?;
        refuse_unsafe_call()?;
        lock(&REGIONS).insert(start, Region { start, bytes, contents: start, kind: Kind::Registered, gpu, file: -1 });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(out: Out<'_, u64>, address: u64, _flags: c_uint) -> c_int {
    answer(out, || space::find(address).map(|_| address).ok_or(INVALID_VALUE))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(start: u64) -> c_int {
    export(|| release(start, &[Kind::Device, Kind::Managed]))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(start: u64) -> c_int {
    export(|| release(start, &[Kind::Pinned]))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(start: u64) -> c_int {
    export(|| release(start, &[Kind::Registered]))
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcCloseMemHandle(start: u64) -> c_int {
    export(|| release(start, &[Kind::Imported]))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64) -> c_int {
    export(|| {
        let gpu = device::current()?;
        let is_there = |region: &&Region| region.kind == Kind::Device && region.gpu == gpu;
        *free = GPU_BYTES - lock(&REGIONS).values().filter(is_there).map(|region| region.bytes).sum::<u64>();
        *total = GPU_BYTES;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    count: c_uint,
    attributes: *const c_int,
    values: *const *mut c_int,
    address: u64,
) -> c_int {
    const MEMORY_TYPE: c_int = 2;
    const IS_MANAGED: c_int = 8;
    const DEVICE_ORDINAL: c_int = 9;
    export(|| {
        // It needs no context, but fails in a broken one.
        device::current().or_else(|status| if status == INVALID_CONTEXT { Ok(0) } else { Err(status) })?;
        let region = space::find(address);
        for at in 0..count as usize {
            // SAFETY: the caller gives `count` attributes.
            let value = match (unsafe { *attributes.add(at) }, region) {
                (MEMORY_TYPE | IS_MANAGED | DEVICE_ORDINAL, None) => 0,
                (MEMORY_TYPE, Some(Region { kind: Kind::Pinned | Kind::Registered, .. })) => 1,
                (MEMORY_TYPE, Some(_)) => 2,
                (IS_MANAGED, Some(region)) => (region.kind == Kind::Managed).into(),
                (DEVICE_ORDINAL, Some(region)) => device::ordinal(region.gpu)?,
                _ => return Err(INVALID_VALUE),
            };
            // SAFETY: and room for each one's value.
            unsafe { **values.add(at) = value };
        }
        Ok(())
    })
}

/// A `CUipcMemHandle`.
#[repr(C)]
struct IpcHandle {
    process: u32,
    file: c_int,
    gpu: usize,
    bytes: u64,
    padding: [u8; 40],
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(out: &mut [u8; 64], start: u64) -> c_int {
    export(|| {
        let Region { file, gpu, bytes, .. } =
            space::find(start).filter(|it| it.kind == Kind::Device).ok_or(INVALID_VALUE)?;
        let handle = IpcHandle { process: std::process::id(), file, gpu, bytes, padding: [0; 40] };
        // SAFETY: the handle has 64 bytes, and no padding of the compiler's.
        *out = unsafe { std::mem::transmute::<IpcHandle, [u8; 64]>(handle) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(out: Out<'_, u64>, handle: IpcHandle, _flags: c_uint) -> c_int {
    answer(out, || {
        let gpu = device::current()?;
        ensure(handle.process != std::process::id(), INVALID_CONTEXT)?;
        ensure(device::reaches(gpu, handle.gpu), PEER_ACCESS_UNSUPPORTED)?;
        let path = format!("/proc/{}/fd/{}", handle.process, handle.file);
        let file = File::options().read(true).write(true).open(path).map_err(|_| INVALID_VALUE)?;
        file.lock_shared().map_err(|_| INVALID_VALUE)?;
        Ok(map(file, handle.bytes, Kind::Imported, gpu)?.start)
    })
}

/// Where the CPU finds a range of CUDA's memory; nothing for ordinary memory.
fn contents(address: u64, bytes: u64) -> Result<Option<usize>> {
    let Some(region) = space::find(address) else { return Ok(None) };
    ensure(region.holds(address, bytes), INVALID_VALUE)?;
    Ok(Some(region.host_address(address).expose_provenance()))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyAsync(to: u64, from: u64, bytes: u64, stream: StreamHandle) -> c_int {
    export(|| {
        let known = [contents(to, bytes)?, contents(from, bytes)?];
        let to = known[0].unwrap_or(to as usize);
        let from = known[1].unwrap_or(from as usize);
        stream.get()?.submit(Action::Work(Work::Copy { to, from, bytes: bytes as usize }))?;
        // CUDA is done with ordinary memory when the call returns.
        if bytes > 0 && known.contains(&None) {
            stream.get()?.tail()?.wait();
        }
        stream.get().map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, byte: u8, bytes: u64, stream: StreamHandle) -> c_int {
    export(|| {
        let to = contents(to, bytes)?.ok_or(INVALID_VALUE)?;
        stream.get()?.submit(Action::Work(Work::Fill { to, byte, bytes: bytes as usize }))
    })
}
