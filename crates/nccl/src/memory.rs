//! Memory that peers can read directly.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Mutex;

use tutti_runtime::SharedBuffer;

use crate::handle::Handle;
use crate::lifecycle::{Out, answer};
use crate::result::{Code, export, invalid, lock, required};

/// By address.
static ALLOCATIONS: Mutex<BTreeMap<usize, SharedBuffer>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
extern "C" fn ncclMemAlloc(pointer: Out<'_, *mut u8>, size: usize) -> Code {
    answer(pointer, "ptr", || {
        if size == 0 {
            return Ok(ptr::null_mut());
        }
        let buffer = SharedBuffer::new(size)?;
        let start = buffer.as_ptr();
        lock(&ALLOCATIONS).insert(start.addr(), buffer);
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
