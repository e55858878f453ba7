//! GPUs, and making one current.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError};

use crate::api::{Handle, api, call, get};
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

impl Current {
    /// Looks, without starting CUDA.
    pub fn get() -> Self {
        const INVALID_CONTEXT: c_int = 201;
        let mut ordinal = 0;
        // SAFETY: the argument is valid for writing.
        match api().map(|api| unsafe { (api.cuCtxGetDevice)(&mut ordinal) }) {
            Ok(0) => Self::Gpu(ordinal as usize),
            Ok(INVALID_CONTEXT) => Self::NoContext,
            _ => Self::Unused,
        }
    }
}

impl Device {
    /// Starts CUDA and counts the visible GPUs. A machine without a driver gives an error that says so.
    pub fn count() -> Result<usize> {
        const NO_DEVICE: c_int = 100;
        // SAFETY: neither call takes anything but room for its result.
        unsafe {
            match call!(cuInit(0), allowed NO_DEVICE)? {
                NO_DEVICE => Ok(0),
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
            return Err(Error(format!("there is no GPU {ordinal}: this process sees {count}")));
        }
        let ordinal = ordinal as c_int;
        // SAFETY: the ordinal is in range.
        let device = Self { ordinal, context: unsafe { get!(cuDevicePrimaryCtxRetain(ordinal)) }? };
        retained.push(device);
        Ok(device)
    }

    /// The calling thread's GPU, which is GPU 0 if it has chosen none.
    pub fn current() -> Result<Self> {
        Self::new(if let Current::Gpu(ordinal) = Current::get() { ordinal } else { 0 })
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
        self.attribute(16)
    }

    /// Its compute capability, such as 90 for 9.0.
    pub fn capability(self) -> Result<u32> {
        Ok(self.attribute(75)? * 10 + self.attribute(76)?)
    }

    /// Whether NVLink joins it to the GPU with this UUID, which is known only if this process sees that one too.
    pub fn has_nvlink_to(self, uuid: [u8; 16]) -> Result<bool> {
        // Of the links between GPUs, only NVLink carries all atomics.
        const NATIVE_ATOMICS: c_int = 3;
        for other in (0..Self::count()? as c_int).filter(|&other| other != self.ordinal) {
            // SAFETY: both ordinals are in range.
            unsafe {
                if get!(cuDeviceGetUuid_v2(other))? == uuid {
                    return Ok(get!(cuDeviceGetP2PAttribute(NATIVE_ATOMICS, self.ordinal, other))? != 0);
                }
            }
        }
        Ok(false)
    }

    /// Lets this GPU's kernels use the memory that this process has on `other`.
    pub fn reach(self, other: Self) -> Result<()> {
        const ALREADY_ENABLED: c_int = 704;
        let _entered = self.enter()?;
        // SAFETY: both contexts are kept for ever.
        unsafe { call!(cuCtxEnablePeerAccess(other.context, 0), allowed ALREADY_ENABLED) }.map(drop)
    }

    /// Makes it the thread's GPU for a while, during which the thread's calls do not spoil a graph's capture.
    pub fn enter(self) -> Result<Entered> {
        const RELAXED: c_int = 2;
        // SAFETY: the context is kept for ever, and the other arguments are valid for writing.
        unsafe {
            let (context, mut mode) = (get!(cuCtxGetCurrent())?, RELAXED);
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
