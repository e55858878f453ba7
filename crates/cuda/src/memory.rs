//! Memory that kernels can use. Freeing any of it waits until the GPU is idle.

use std::ffi::c_int;

use crate::abi::Address;
use crate::api::{Api, IpcHandle, api, call, get};
use crate::constants::*;
use crate::device::{Device, is_unused};
use crate::error::Result;

/// What kind of memory an address is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// Ordinary host memory, or none that CUDA knows.
    Pageable,
    /// Page-locked host memory.
    Pinned,
    /// Memory that moves between the host and GPUs.
    Managed,
    /// The memory of the GPU with this ordinal.
    Device(usize),
}

impl MemoryKind {
    /// Asks CUDA, without starting it. Where there is no driver this costs one load.
    #[inline]
    pub fn of(pointer: *const u8) -> Result<Self> {
        api().map_or(Ok(Self::Pageable), |api| Self::look_up(api, pointer))
    }

    fn look_up(api: &Api, pointer: *const u8) -> Result<Self> {
        let attributes =
            [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let mut values: [c_int; 3] = [0; 3];
        let places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        // SAFETY: each attribute is at most four bytes. The address is not read.
        let status = unsafe { (api.cuPointerGetAttributes)(3, attributes.as_ptr(), places.as_ptr(), pointer.addr()) };
        Ok(match values {
            _ if is_unused(status) => Self::Pageable,
            _ if status != 0 => return Err(api.explain("cuPointerGetAttributes", status)),
            [_, managed, _] if managed != 0 => Self::Managed,
            [CU_MEMORYTYPE_HOST, ..] => Self::Pinned,
            [CU_MEMORYTYPE_DEVICE, _, ordinal] => Self::Device(ordinal as usize),
            _ => Self::Pageable,
        })
    }
}

/// Declares an owner of an address range, which `release` gives back.
macro_rules! owner {
    ($(#[$doc:meta])+ $name:ident, $release:ident) => {
        $(#[$doc])+
        #[derive(Debug)]
        pub struct $name {
            device: Device,
            start: Address,
        }

        impl $name {
            /// The first byte.
            pub fn as_ptr(&self) -> *mut u8 {
                std::ptr::with_exposed_provenance_mut(self.start)
            }

            /// The GPU that it was made for.
            pub fn device(&self) -> Device {
                self.device
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the range is ours. This fails only if the context is broken or the process is ending.
                _ = self.device.enter().map(|_entered| unsafe { call!($release(self.start)) });
            }
        }
    };
}

owner! {
    /// A GPU's memory, with unspecified contents.
    DeviceMemory, cuMemFree_v2
}

owner! {
    /// Page-locked host memory with unspecified contents, at the same address for the host and every GPU.
    PinnedMemory, cuMemFreeHost
}

owner! {
    /// Another process's [`DeviceMemory`].
    Imported, cuIpcCloseMemHandle
}

owner! {
    /// Somebody else's host memory, page-locked until this is dropped.
    Registered, cuMemHostUnregister
}

impl DeviceMemory {
    /// Allocates `bytes` bytes.
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        let _entered = device.enter()?;
        // SAFETY: any size may be asked for.
        Ok(Self { device, start: unsafe { get!(cuMemAlloc_v2(bytes.max(1))) }? })
    }

    /// A handle for other processes on this host.
    pub fn export(&self) -> Result<IpcHandle> {
        let _entered = self.device.enter()?;
        // SAFETY: the address starts an allocation.
        unsafe { get!(cuIpcGetMemHandle(self.start)) }
    }
}

impl PinnedMemory {
    /// Allocates `bytes` bytes.
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        let _entered = device.enter()?;
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: any size may be asked for.
        let start = unsafe { get!(cuMemHostAlloc(bytes.max(1), flags)) }?;
        Ok(Self { device, start })
    }
}

impl Imported {
    /// Maps the memory for `device`, which fails if that cannot reach it.
    pub fn new(device: Device, handle: IpcHandle) -> Result<Self> {
        let _entered = device.enter()?;
        // SAFETY: the driver checks the handle.
        Ok(Self { device, start: unsafe { get!(cuIpcOpenMemHandle_v2(handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)) }? })
    }
}

impl Registered {
    /// Page-locks `bytes` bytes at `start`. Also returns where kernels find them.
    ///
    /// # Safety
    /// The memory must stay mapped until the result is dropped.
    pub unsafe fn new(device: Device, start: *mut u8, bytes: usize) -> Result<(Self, *mut u8)> {
        let _entered = device.enter()?;
        let start = start.expose_provenance();
        // SAFETY: passed on from the caller.
        unsafe {
            call!(cuMemHostRegister_v2(start, bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP))?;
            let this = Self { device, start };
            Ok((this, std::ptr::with_exposed_provenance_mut(get!(cuMemHostGetDevicePointer_v2(start, 0))?)))
        }
    }
}
