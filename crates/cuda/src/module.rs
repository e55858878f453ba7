//! Compiled kernels.

use std::ffi::{CStr, c_int};

use crate::abi::Handle;
use crate::api::{LaunchAttribute, LaunchConfig, call, get};
use crate::constants::*;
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
    shared_bytes: u32,
    has_domains: bool,
}

impl Module {
    /// Loads machine code for this GPU, or PTX that ends in a zero.
    ///
    /// # Safety
    /// The image must be whole, since the driver is not told its length.
    pub unsafe fn load(device: Device, image: &[u8]) -> Result<Self> {
        let _entered = device.enter()?;
        // SAFETY: passed on from the caller.
        Ok(Self { device, handle: unsafe { get!(cuModuleLoadData(image.as_ptr())) }? })
    }

    /// The kernel with this name, to be launched with so many threads and bytes of dynamic shared memory a block.
    pub fn function(self, name: &CStr, threads: u32, shared_bytes: u32) -> Result<Function> {
        let _entered = self.device.enter()?;
        let has_domains = self.device.capability()? >= 90;
        // SAFETY: the module is never unloaded.
        unsafe {
            let handle = get!(cuModuleGetFunction(self.handle, name.as_ptr()))?;
            call!(cuFuncSetAttribute(handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as c_int))?;
            Ok(Function { handle, threads, shared_bytes, has_domains })
        }
    }
}

impl Function {
    /// Queues a launch. The GPU must be [entered](Device::enter).
    ///
    /// It runs in the memory synchronisation domain for remote traffic, as NCCL's kernels do. Its fences then do not
    /// wait for the writes of the program's own kernels, nor theirs for its.
    ///
    /// # Safety
    /// The kernel must take one `T` or nothing, and be safe to run with this one.
    pub unsafe fn launch<T>(self, stream: Stream, blocks: u32, argument: &T) -> Result<()> {
        let mut domain = LaunchAttribute { id: CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, value: [0; 8] };
        domain.value[0] = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
        let config = LaunchConfig {
            grid_x: blocks,
            grid_y: 1,
            grid_z: 1,
            block_x: self.threads,
            block_y: 1,
            block_z: 1,
            shared_bytes: self.shared_bytes,
            stream: stream.0,
            attributes: &domain,
            attribute_count: self.has_domains.into(),
        };
        let arguments = [std::ptr::from_ref(argument).cast()];
        // SAFETY: passed on from the caller. The driver copies the argument.
        unsafe { call!(cuLaunchKernelEx(&config, self.handle, arguments.as_ptr(), 0)) }.map(drop)
    }
}
