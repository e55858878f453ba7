//! Allocating and registering buffers.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Mutex;

use tutti_core::SharedBuffer;
use tutti_core::cuda_error;
use tutti_cuda::{Device, DeviceMemory};

use crate::handle::Handle;
use crate::result::{Code, Out, Result, answer, export, invalid, lock, required};

/// What owns each allocation, by address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Box<dyn Send>>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
extern "C" fn ncclMemAlloc(pointer: Out<'_, *mut u8>, size: usize) -> Code {
    answer(pointer, "ptr", || {
        if size == 0 {
            return Ok(ptr::null_mut());
        }
        let (start, owner): (_, Box<dyn Send>) = if Device::count().is_ok_and(|count| count > 0) {
            let memory = Device::current().and_then(|device| DeviceMemory::new(device, size)).map_err(cuda_error)?;
            (memory.as_ptr(), Box::new(memory))
        } else {
            let buffer = SharedBuffer::new(size)?;
            (buffer.as_ptr(), Box::new(buffer))
        };
        lock(&ALLOCATIONS).insert(start.addr(), owner);
        Ok(start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclMemFree(pointer: *mut u8) -> Code {
    export(|| {
        let buffer = lock(&ALLOCATIONS).remove(&pointer.addr());
        if buffer.is_none() && !pointer.is_null() {
            return Err(invalid(format_args!("ptr {pointer:p} is not from ncclMemAlloc, or is already freed")));
        }
        Ok(())
    })
}

/// The runtime knows its own memory by address and needs nothing to use any other, so the handle is only a token.
#[unsafe(no_mangle)]
extern "C" fn ncclCommRegister(
    comm: Option<Handle>,
    buffer: Option<NonNull<c_void>>,
    _size: usize,
    handle: Out<'_, NonNull<c_void>>,
) -> Code {
    answer(handle, "handle", || required(comm, "comm").and(required(buffer, "buff")))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDeregister(comm: Option<Handle>, _handle: *mut c_void) -> Code {
    export(|| required(comm, "comm").map(drop))
}

fn with_window(comm: Option<Handle>, window: usize, get: fn(&mut Option<usize>) -> Option<usize>) -> Result<usize> {
    let buffer = lock(&Handle::share(comm)?.windows.0).get_mut(window.wrapping_sub(1)).and_then(get);
    buffer.ok_or_else(|| invalid(format_args!("win is not registered on this communicator")))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowRegister(
    comm: Option<Handle>,
    buffer: Option<NonNull<c_void>>,
    _size: usize,
    window: Out<'_, usize>,
    _flags: c_int,
) -> Code {
    answer(window, "win", || {
        let comm = Handle::share(comm)?;
        let buffer = required(buffer, "buff")?;
        let mut windows = lock(&comm.windows.0);
        windows.push(Some(buffer.as_ptr().expose_provenance()));
        Ok(windows.len())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(comm: Option<Handle>, window: usize) -> Code {
    export(|| if window == 0 { Ok(()) } else { with_window(comm, window, Option::take).map(drop) })
}

#[unsafe(no_mangle)]
extern "C" fn ncclWinGetUserPtr(comm: Option<Handle>, window: usize, buffer: Out<'_, usize>) -> Code {
    answer(buffer, "outUserPtr", || with_window(comm, window, |buffer| *buffer))
}
