//! Streams and events. Calls on the default stream need its GPU to be [entered](Device::enter).

use std::ffi::c_void;
use std::ops::Deref;

use crate::abi::Handle;
use crate::api::{call, get};
use crate::constants::*;
use crate::device::Device;
use crate::error::Result;

/// A `cudaStream_t` that somebody else owns. The default is the legacy default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub(crate) Handle);

impl Stream {
    /// Takes a `cudaStream_t` or `CUstream`.
    ///
    /// # Safety
    /// It must be a stream, or a value that stands for a default one, for as long as the result is used.
    pub unsafe fn from_raw(raw: *mut c_void) -> Self {
        Self(raw.expose_provenance())
    }

    /// The `cudaStream_t`.
    pub fn as_raw(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// Waits until all that was queued is done.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the handle is a stream.
        unsafe { call!(cuStreamSynchronize(self.0)) }.map(drop)
    }

    /// Whether all that was queued is done.
    pub fn is_idle(self) -> Result<bool> {
        // SAFETY: the handle is a stream.
        unsafe { call!(cuStreamQuery(self.0), allowed CUDA_ERROR_NOT_READY) }.map(|status| status == 0)
    }

    /// Queues a copy between any two kinds of memory.
    ///
    /// # Safety
    /// Both ranges must be valid until the copy has run, and apart.
    pub unsafe fn copy(self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuMemcpyAsync(to.expose_provenance(), from.expose_provenance(), bytes, self.0)) }.map(drop)
    }

    /// Queues the filling of GPU memory with one byte.
    ///
    /// # Safety
    /// The range must be valid until that has run.
    pub unsafe fn fill(self, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuMemsetD8Async(to.expose_provenance(), byte, bytes, self.0)) }.map(drop)
    }

    /// Holds later work back until the word at `address` is `value`. The GPU meanwhile serves other processes.
    ///
    /// # Safety
    /// The GPU must be able to read the word until then.
    pub unsafe fn wait_for_value(self, address: *const u32, value: u32) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuStreamWaitValue32_v2(self.0, address.expose_provenance(), value, CU_STREAM_WAIT_VALUE_EQ)) }
            .map(drop)
    }

    /// Holds later work back until `event`'s last record.
    pub fn wait(self, event: &Event) -> Result<()> {
        // SAFETY: both handles are valid.
        unsafe { call!(cuStreamWaitEvent(self.0, event.0, CU_EVENT_WAIT_DEFAULT)) }.map(drop)
    }

    /// In a capture: holds later work back until what is `event`'s last record when the graph is launched.
    pub fn wait_at_replay(self, event: &Event) -> Result<()> {
        // SAFETY: both handles are valid.
        unsafe { call!(cuStreamWaitEvent(self.0, event.0, CU_EVENT_WAIT_EXTERNAL)) }.map(drop)
    }

    /// Makes `event` stand for all that was queued.
    pub fn record(self, event: &Event) -> Result<()> {
        // SAFETY: both handles are valid.
        unsafe { call!(cuEventRecordWithFlags(event.0, self.0, CU_EVENT_RECORD_DEFAULT)) }.map(drop)
    }

    /// Records a `cudaEvent_t` that somebody else owns.
    ///
    /// # Safety
    /// It must be an event.
    pub unsafe fn record_raw(self, event: *mut c_void) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuEventRecordWithFlags(event.expose_provenance(), self.0, CU_EVENT_RECORD_DEFAULT)) }.map(drop)
    }
}

/// A stream that does not wait for the default one.
#[derive(Debug)]
pub struct OwnedStream(Stream);

impl OwnedStream {
    /// Makes one on `device`.
    pub fn new(device: Device) -> Result<Self> {
        let _entered = device.enter()?;
        // SAFETY: the call takes only flags.
        unsafe { get!(cuStreamCreate(CU_STREAM_NON_BLOCKING)) }.map(|handle| Self(Stream(handle)))
    }
}

impl Deref for OwnedStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours. What is queued on it still runs.
        _ = unsafe { call!(cuStreamDestroy_v2(self.0.0)) };
    }
}

/// A point in a stream.
#[derive(Debug)]
pub struct Event(pub(crate) Handle);

impl Event {
    /// Makes one on `device`.
    pub fn new(device: Device) -> Result<Self> {
        let _entered = device.enter()?;
        // SAFETY: the call takes only flags.
        unsafe { get!(cuEventCreate(CU_EVENT_DISABLE_TIMING)) }.map(Self)
    }

    /// Whether the stream has passed it, or it was never recorded.
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        unsafe { call!(cuEventQuery(self.0), allowed CUDA_ERROR_NOT_READY) }.map(|status| status == 0)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        _ = unsafe { call!(cuEventDestroy_v2(self.0)) };
    }
}
