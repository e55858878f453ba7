//! Compiled kernels.

use std::ffi::{CStr, c_int};

use crate::api::{Handle, call, get};
use crate::device::Device;
use crate::error::Result;
use crate::stream::Stream;

/// Compiled code, loaded for the life of the process: loading or unloading waits for every kernel that is running.
#[derive(Clone, Copy, Debug)]
pub struct Module {
    device: Device,
    handle: Handle,
}

/// A kernel.
#[derive(Clone, Copy, Debug)]
pub struct Function {
    handle: Handle,
    threads: u32,
}

impl Module {
    /// Loads what NVRTC made for this GPU.
    ///
    /// # Safety
    /// The image must be whole, since the driver is not told its length.
    pub unsafe fn load(device: Device, image: &[u8]) -> Result<Self> {
        let _entered = device.enter()?;
        // SAFETY: passed on from the caller.
        Ok(Self { device, handle: unsafe { get!(cuModuleLoadData(image.as_ptr())) }? })
    }

    /// The kernel with this name, to be launched with as many threads a block as its launch bounds allow.
    pub fn function(self, name: &CStr) -> Result<Function> {
        const MAX_THREADS_PER_BLOCK: c_int = 0;
        let _entered = self.device.enter()?;
        // SAFETY: the module is never unloaded.
        unsafe {
            let handle = get!(cuModuleGetFunction(self.handle, name.as_ptr()))?;
            Ok(Function { handle, threads: get!(cuFuncGetAttribute(MAX_THREADS_PER_BLOCK, handle))? as u32 })
        }
    }
}

impl Function {
    /// Queues a launch. The GPU must be [entered](Device::enter).
    ///
    /// # Safety
    /// The kernel must take one `T` or nothing, and be safe to run with this one.
    pub unsafe fn launch<T>(self, stream: Stream, blocks: u32, argument: &T) -> Result<()> {
        let arguments = [std::ptr::from_ref(argument).cast()];
        let Self { handle, threads } = self;
        // SAFETY: passed on from the caller. The driver copies the argument.
        unsafe { call!(cuLaunchKernel(handle, blocks, 1, 1, threads, 1, 1, 0, stream.0, arguments.as_ptr(), 0)) }
            .map(drop)
    }
}
