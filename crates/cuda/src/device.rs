//! GPUs, and making one current.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError};

use crate::abi::Handle;
use crate::api::{api, call, get};
use crate::constants::*;
use crate::error::{Error, Result};

/// A GPU whose primary context is kept for the life of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    ordinal: c_int,
    context: Handle,
}

/// How far the calling thread has come with CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Current {
    /// There is no driver, or the process has not started it.
    Unused,
    /// The process has started CUDA, but this thread has no context. CUDA's runtime would take GPU 0.
    NoContext,
    /// The GPU with this ordinal is current.
    Gpu(usize),
}

/// Whether `status` means only that the process is not using CUDA. Any other failure says nothing of the kind.
pub(crate) fn is_unused(status: c_int) -> bool {
    matches!(status, CUDA_ERROR_NOT_INITIALIZED | CUDA_ERROR_STUB_LIBRARY | CUDA_ERROR_NO_DEVICE)
}

impl Current {
    /// Looks, without starting CUDA. It fails if the context is broken, or the driver is shutting down.
    #[inline]
    pub fn get() -> Result<Self> {
        let Ok(api) = api() else { return Ok(Self::Unused) };
        let mut ordinal = 0;
        // SAFETY: the argument is valid for writing.
        match unsafe { (api.cuCtxGetDevice)(&mut ordinal) } {
            0 => Ok(Self::Gpu(ordinal as usize)),
            CUDA_ERROR_INVALID_CONTEXT => Ok(Self::NoContext),
            status if is_unused(status) => Ok(Self::Unused),
            status => Err(api.explain("cuCtxGetDevice", status)),
        }
    }

    /// The ordinal of the thread's GPU, if it has chosen one.
    pub fn ordinal(self) -> Option<usize> {
        if let Self::Gpu(ordinal) = self { Some(ordinal) } else { None }
    }
}

/// The latest major version of CUDA that the driver supports, such as 13.
pub fn driver_version() -> Result<u32> {
    // SAFETY: the call takes only room for its result.
    unsafe { get!(cuDriverGetVersion()) }.map(|version| version as u32 / 1000)
}

impl Device {
    /// Starts CUDA and counts the visible GPUs. A machine without a driver gives an error that says so.
    pub fn count() -> Result<usize> {
        // SAFETY: neither call takes anything but room for its result.
        unsafe {
            match call!(cuInit(0), allowed CUDA_ERROR_NO_DEVICE)? {
                CUDA_ERROR_NO_DEVICE => Ok(0),
                _ => get!(cuDeviceGetCount()).map(|count| count as usize),
            }
        }
    }

    /// The visible GPU with this number.
    pub fn new(ordinal: usize) -> Result<Self> {
        static RETAINED: Mutex<Vec<Device>> = Mutex::new(Vec::new());
        let mut retained = RETAINED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&known) = retained.iter().find(|it| it.ordinal() == ordinal) {
            return Ok(known);
        }
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::new(format!("there is no GPU {ordinal}: this process sees {count}")));
        }
        let ordinal = ordinal as c_int;
        // SAFETY: the ordinal is in range.
        let device = Self { ordinal, context: unsafe { get!(cuDevicePrimaryCtxRetain(ordinal)) }? };
        retained.push(device);
        Ok(device)
    }

    /// The calling thread's GPU, which is GPU 0 if it has chosen none.
    pub fn current() -> Result<Self> {
        Self::new(Current::get()?.ordinal().unwrap_or(0))
    }

    /// Its number among the visible GPUs.
    pub fn ordinal(self) -> usize {
        self.ordinal as usize
    }

    /// What identifies it in every process.
    pub fn uuid(self) -> Result<[u8; 16]> {
        // SAFETY: the ordinal is in range.
        unsafe { get!(cuDeviceGetUuid_v2(self.ordinal)) }
    }

    fn attribute(self, attribute: c_int) -> Result<u32> {
        // SAFETY: the ordinal is in range.
        unsafe { get!(cuDeviceGetAttribute(attribute, self.ordinal)) }.map(|value| value as u32)
    }

    /// How many multiprocessors it has.
    pub fn multiprocessors(self) -> Result<u32> {
        self.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// Its compute capability, such as 90 for 9.0.
    pub fn capability(self) -> Result<u32> {
        let major = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(major * 10 + self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    /// How many bytes of its memory are free.
    pub fn free_memory(self) -> Result<usize> {
        let _entered = self.enter()?;
        // SAFETY: the call takes only room for its results.
        unsafe { get!(cuMemGetInfo_v2(&mut 0)) }
    }

    /// Whether NVLink joins it to the GPU with this UUID, which is known only if this process sees that one too.
    pub fn has_nvlink_to(self, uuid: [u8; 16]) -> Result<bool> {
        // Of the links between GPUs, only NVLink carries all atomics.
        let atomics = CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        for other in (0..Self::count()? as c_int).filter(|&other| other != self.ordinal) {
            // SAFETY: both ordinals are in range.
            unsafe {
                if get!(cuDeviceGetUuid_v2(other))? == uuid {
                    return Ok(get!(cuDeviceGetP2PAttribute(atomics, self.ordinal, other))? != 0);
                }
            }
        }
        Ok(false)
    }

    /// Lets this GPU's kernels use the memory that this process has on `other`.
    pub fn reach(self, other: Self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: both contexts are kept for ever.
        unsafe { call!(cuCtxEnablePeerAccess(other.context, 0), allowed CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) }
            .map(drop)
    }

    /// Makes it the thread's GPU for a while, during which the thread's calls do not spoil a graph's capture.
    pub fn enter(self) -> Result<Entered> {
        // SAFETY: the context is kept for ever, and the other arguments are valid for writing.
        unsafe {
            let context = get!(cuCtxGetCurrent())?;
            let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
            let context = (context != self.context).then_some(context);
            if context.is_some() {
                call!(cuCtxSetCurrent(self.context))?;
            }
            call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
            Ok(Entered { context, mode, thread: PhantomData })
        }
    }
}

/// Restores the thread's context and capture mode when dropped.
pub struct Entered {
    context: Option<Handle>,
    mode: c_int,
    thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: both are what this thread had before.
        unsafe {
            _ = call!(cuThreadExchangeStreamCaptureMode(&mut self.mode));
            _ = self.context.map(|context| call!(cuCtxSetCurrent(context)));
        }
    }
}
