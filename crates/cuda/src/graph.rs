//! Graphs, and adding to one that is being captured.

use std::ffi::c_void;
use std::sync::Arc;

use crate::abi::Handle;
use crate::api::{HostCall, call, get};
use crate::constants::*;
use crate::error::{Error, Result};
use crate::stream::{Event, Stream};

/// Where a stream is in a capture.
#[derive(Debug)]
pub struct Capture {
    /// Unique in the process.
    pub id: u64,
    graph: Handle,
    /// The nodes that the stream's next one will wait for.
    tips: Vec<Handle>,
}

/// A node of a graph that is being captured.
#[derive(Clone, Copy, Debug)]
pub struct Node(Handle);

impl Capture {
    /// Nothing if the stream runs its work.
    pub fn of(stream: Stream) -> Result<Option<Self>> {
        let mut this = Self { id: 0, graph: 0, tips: Vec::new() };
        let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
        let mut tips = std::ptr::null();
        let mut count = 0;
        // SAFETY: the handle is a stream, and the rest is room for results.
        unsafe {
            call!(cuStreamGetCaptureInfo_v2(
                stream.0,
                &mut status,
                &mut this.id,
                &mut this.graph,
                &mut tips,
                &mut count
            ))
        }?;
        match status {
            CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
            CU_STREAM_CAPTURE_STATUS_ACTIVE => {
                // SAFETY: the driver gave that many nodes, which stay until the next call on the stream.
                this.tips.extend((0..count).map(|at| unsafe { *tips.add(at) }));
                Ok(Some(this))
            }
            _ => Err(Error::new("the stream is in a graph's capture that an earlier error has invalidated")),
        }
    }

    /// Has the graph record `event` once all that the stream has captured so far, and `after`, are done. The stream's
    /// later work does not wait for that.
    ///
    /// # Safety
    /// The capture has not ended, and `after` is of it.
    pub unsafe fn record_aside(mut self, event: &Event, after: Option<Node>) -> Result<Node> {
        self.tips.extend(after.map(|node| node.0));
        // SAFETY: passed on from the caller.
        unsafe { get!(cuGraphAddEventRecordNode(self.graph, self.tips.as_ptr(), self.tips.len(), event.0)) }.map(Node)
    }

    /// Keeps `value` until the graph and all its copies have been destroyed, and their launches have finished.
    ///
    /// # Safety
    /// The capture has not ended. Dropping the value must not use CUDA.
    pub unsafe fn keep<T: Send + Sync + 'static>(&self, value: Arc<T>) -> Result<()> {
        extern "C" fn destroy<T>(value: *mut c_void) {
            // SAFETY: the driver gives back the pointer from `into_raw`, once.
            drop(unsafe { Arc::from_raw(value.cast::<T>()) });
        }
        let value = Arc::into_raw(value).cast_mut().cast();
        // SAFETY: the object starts with one reference, which is released once the graph has its own.
        unsafe {
            let object = get!(cuUserObjectCreate(value, destroy::<T>, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
            let object = object.inspect_err(|_| destroy::<T>(value))?;
            let retained = call!(cuGraphRetainUserObject(self.graph, object, 1, 0));
            retained.and(call!(cuUserObjectRelease(object, 1))).map(drop)
        }
    }

    /// Has each launch of the graph call `function` on a thread of the driver's. The call waits for no other node, and
    /// none for it.
    ///
    /// # Safety
    /// The capture has not ended. The call must be sound for as long as the graph exists, and must not use CUDA.
    pub unsafe fn call_at_launch(&self, function: extern "C" fn(*mut c_void), argument: *mut c_void) -> Result<()> {
        let call = HostCall { function, argument };
        // SAFETY: passed on from the caller.
        unsafe { get!(cuGraphAddHostNode(self.graph, std::ptr::null(), 0, &call)) }.map(drop)
    }
}

/// Work that can be launched again and again.
#[derive(Debug)]
pub struct Graph(Handle);

impl Graph {
    /// Keeps what `queue` puts on `stream`, instead of running it.
    pub fn capture(stream: Stream, queue: impl FnOnce()) -> Result<Self> {
        let mut graph = 0;
        // SAFETY: the handles are a stream and the graph that the driver gave.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream.0, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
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
