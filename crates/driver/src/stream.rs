//! Streams, events and graphs. Calls on the default stream need its GPU to be [entered](Device::enter).

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Deref;

use crate::api::{Handle, call, get};
use crate::device::Device;
use crate::error::Result;

const NOT_READY: c_int = 600;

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
        unsafe { call!(cuStreamQuery(self.0), allowed NOT_READY) }.map(|status| status == 0)
    }

    /// The number of the capture that the stream is part of, if any.
    pub fn capture(self) -> Result<Option<u64>> {
        let (mut status, mut id) = (0, 0);
        // SAFETY: the handle is a stream, and the results that are not wanted may be null.
        unsafe { call!(cuStreamGetCaptureInfo_v2(self.0, &mut status, &mut id, 0, 0, 0)) }?;
        Ok((status != 0).then_some(id))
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
        const EQUAL: c_uint = 1;
        // SAFETY: passed on from the caller.
        unsafe { call!(cuStreamWaitValue32_v2(self.0, address.expose_provenance(), value, EQUAL)) }.map(drop)
    }

    /// Holds later work back until `event`'s last record. In a capture, `external` means its last when the graph runs.
    pub fn wait(self, event: &Event, external: bool) -> Result<()> {
        // SAFETY: both handles are valid.
        unsafe { call!(cuStreamWaitEvent(self.0, event.0, external.into())) }.map(drop)
    }

    /// Makes `event` stand for all that was queued. In a capture, `external` means each time that the graph runs.
    pub fn record(self, event: &Event, external: bool) -> Result<()> {
        // SAFETY: both handles are valid.
        unsafe { call!(cuEventRecordWithFlags(event.0, self.0, external.into())) }.map(drop)
    }

    /// Records a `cudaEvent_t` that somebody else owns.
    ///
    /// # Safety
    /// It must be an event.
    pub unsafe fn record_raw(self, event: *mut c_void) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuEventRecordWithFlags(event.expose_provenance(), self.0, 0)) }.map(drop)
    }
}

/// A stream that does not wait for the default one.
#[derive(Debug)]
pub struct OwnedStream(Stream);

impl OwnedStream {
    /// Makes one on `device`.
    pub fn new(device: Device) -> Result<Self> {
        const NON_BLOCKING: c_uint = 1;
        let _entered = device.enter()?;
        // SAFETY: the call takes only flags.
        unsafe { get!(cuStreamCreate(NON_BLOCKING)) }.map(|handle| Self(Stream(handle)))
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
pub struct Event(Handle);

impl Event {
    /// Makes one on `device`.
    pub fn new(device: Device) -> Result<Self> {
        const WITHOUT_TIMING: c_uint = 2;
        let _entered = device.enter()?;
        // SAFETY: the call takes only flags.
        unsafe { get!(cuEventCreate(WITHOUT_TIMING)) }.map(Self)
    }

    /// Whether the stream has passed it, or it was never recorded.
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        unsafe { call!(cuEventQuery(self.0), allowed NOT_READY) }.map(|status| status == 0)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        _ = unsafe { call!(cuEventDestroy_v2(self.0)) };
    }
}

/// Work that can be launched again and again.
#[derive(Debug)]
pub struct Graph(Handle);

impl Graph {
    /// Keeps what `queue` puts on `stream`, instead of running it.
    pub fn capture(stream: Stream, queue: impl FnOnce()) -> Result<Self> {
        const THREAD_LOCAL: c_int = 1;
        let mut graph = 0;
        // SAFETY: the handles are a stream and the graph that the driver gave.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream.0, THREAD_LOCAL))?;
            queue();
            call!(cuStreamEndCapture(stream.0, &mut graph))?;
            let made = get!(cuGraphInstantiateWithFlags(graph, 0)).map(Self);
            call!(cuGraphDestroy(graph)).and(made)
        }
    }

    /// Queues the work.
    ///
    /// # Safety
    /// All memory that it uses must be valid until it has run.
    pub unsafe fn launch(&self, stream: Stream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuGraphLaunch(self.0, stream.0)) }.map(drop)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        _ = unsafe { call!(cuGraphExecDestroy(self.0)) };
    }
}
