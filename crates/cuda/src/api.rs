//! The driver's functions, as CUDA 12.0 has them.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::abi::{Address, Handle, functions, structure};
use crate::error::{Error, Result, loader_message};

structure! {
    LaunchConfig = "CUlaunchConfig" {
        grid_x: c_uint = "gridDimX",
        grid_y: c_uint = "gridDimY",
        grid_z: c_uint = "gridDimZ",
        block_x: c_uint = "blockDimX",
        block_y: c_uint = "blockDimY",
        block_z: c_uint = "blockDimZ",
        shared_bytes: c_uint = "sharedMemBytes",
        stream: Handle = "hStream",
        attributes: *const LaunchAttribute = "attrs",
        attribute_count: c_uint = "numAttrs",
    }
}

structure! {
    LaunchAttribute = "CUlaunchAttribute" {
        id: c_int = "id",
        value: [u64; 8] = "value",
    }
}

structure! {
    HostCall = "CUDA_HOST_NODE_PARAMS" {
        function: extern "C" fn(*mut c_void) = "fn",
        argument: *mut c_void = "userData",
    }
}

/// What another process needs to import [`DeviceMemory`](crate::DeviceMemory).
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

impl Default for IpcHandle {
    fn default() -> Self {
        Self([0; 64])
    }
}

functions! {
    Api {
        cuInit(c_uint);
        cuDriverGetVersion(*mut c_int);
        cuGetErrorName(c_int, *mut *const c_char);
        cuGetErrorString(c_int, *mut *const c_char);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGetAttribute(*mut c_int, c_int, c_int);
        cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
        cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
        cuDeviceGetP2PAttribute(*mut c_int, c_int, c_int, c_int);
        cuDevicePrimaryCtxRetain(*mut Handle, c_int);
        cuCtxGetCurrent(*mut Handle);
        cuCtxSetCurrent(Handle);
        cuCtxGetDevice(*mut c_int);
        cuCtxEnablePeerAccess(Handle, c_uint);
        cuThreadExchangeStreamCaptureMode(*mut c_int);
        cuMemAlloc_v2(*mut Address, usize);
        cuMemFree_v2(Address);
        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuMemHostAlloc(*mut Address, usize, c_uint);
        cuMemFreeHost(Address);
        cuMemHostRegister_v2(Address, usize, c_uint);
        cuMemHostUnregister(Address);
        cuMemHostGetDevicePointer_v2(*mut Address, Address, c_uint);
        cuMemcpyAsync(Address, Address, usize, Handle);
        cuMemsetD8Async(Address, u8, usize, Handle);
        cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, Address);
        cuIpcGetMemHandle(*mut IpcHandle, Address);
        cuIpcOpenMemHandle_v2(*mut Address, IpcHandle, c_uint);
        cuIpcCloseMemHandle(Address);
        cuModuleLoadData(*mut Handle, *const u8);
        cuModuleGetFunction(*mut Handle, Handle, *const c_char);
        cuFuncSetAttribute(Handle, c_int, c_int);
        cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const c_void, Address);
        cuStreamCreate(*mut Handle, c_uint);
        cuStreamDestroy_v2(Handle);
        cuStreamSynchronize(Handle);
        cuStreamQuery(Handle);
        cuStreamWaitEvent(Handle, Handle, c_uint);
        cuStreamWaitValue32_v2(Handle, Address, u32, c_uint);
        cuStreamGetCaptureInfo_v2(Handle, *mut c_int, *mut u64, *mut Handle, *mut *const Handle, *mut usize);
        cuStreamBeginCapture_v2(Handle, c_int);
        cuStreamEndCapture(Handle, *mut Handle);
        cuGraphAddEventRecordNode(*mut Handle, Handle, *const Handle, usize, Handle);
        cuGraphAddHostNode(*mut Handle, Handle, *const Handle, usize, *const HostCall);
        cuUserObjectCreate(*mut Handle, *mut c_void, extern "C" fn(*mut c_void), c_uint, c_uint);
        cuUserObjectRelease(Handle, c_uint);
        cuGraphRetainUserObject(Handle, Handle, c_uint, c_uint);
        cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
        cuGraphLaunch(Handle, Handle);
        cuGraphDestroy(Handle);
        cuGraphExecDestroy(Handle);
        cuEventCreate(*mut Handle, c_uint);
        cuEventRecordWithFlags(Handle, Handle, c_uint);
        cuEventQuery(Handle);
        cuEventDestroy_v2(Handle);
    }
}

/// Loads the driver, and does not start it.
#[inline]
pub(crate) fn api() -> Result<&'static Api, &'static Error> {
    static API: OnceLock<Result<Api>> = OnceLock::new();
    let load = || {
        let failed = |what, error| Error::new(format!("GPU memory needs {what}: {}", loader_message(&error)));
        // SAFETY: the driver's initialisers are fit to run in any program.
        let library = unsafe { Library::new("libcuda.so.1") }.map_err(|error| failed("NVIDIA's driver", error))?;
        Api::new(library).map_err(|error| failed("a driver for CUDA 12 or later", error))
    };
    API.get_or_init(load).as_ref()
}

impl Api {
    /// The name of a status and what it means.
    #[cold]
    pub(crate) fn explain(&self, function: &str, status: c_int) -> Error {
        let [name, meaning] = [self.cuGetErrorName, self.cuGetErrorString].map(|look_up| {
            let mut text = std::ptr::null();
            // SAFETY: on success the driver gives a static string.
            unsafe { (look_up(status, &mut text) == 0).then(|| CStr::from_ptr(text).to_string_lossy()) }
        });
        let function = function.trim_end_matches("_v2");
        let name = name.unwrap_or(status.to_string().into());
        let meaning = meaning.unwrap_or("unknown error".into());
        Error { message: format!("CUDA's {function} failed: {meaning} ({name})"), status: Some(status) }
    }
}

/// Calls the driver. Gives the status if it is success or one of those `allowed`.
macro_rules! call {
    ($name:ident($($argument:expr),*) $(, allowed $allowed:expr)?) => {
        $crate::api::api().map_err(Clone::clone).and_then(|api| match (api.$name)($($argument),*) {
            status if status == 0 $(|| status == $allowed)? => Ok(status),
            status => Err(api.explain(stringify!($name), status)),
        })
    };
}
pub(crate) use call;

/// Calls a function whose first argument takes its result.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = Default::default();
        $crate::api::call!($name(&mut result $(, $argument)*)).map(|_| result)
    }};
}
pub(crate) use get;
