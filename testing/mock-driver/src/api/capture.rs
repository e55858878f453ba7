//! Capturing streams, and the graphs that come of it. A graph runs its nodes in the order in which they were added.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::{CString, c_int, c_uint, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use super::queue::{Queue, Work};
use super::status::*;
use super::stream::{Event, Record, Stream, StreamHandle};
use super::user_object::UserObject;
use super::{Out, answer, export, handle};
use crate::lock;

/// Capture modes.
const GLOBAL: c_int = 0;
const RELAXED: c_int = 2;

thread_local! {
    static MODE: Cell<c_int> = const { Cell::new(GLOBAL) };
    /// The description of the graph that the thread captured last.
    pub static LAST_GRAPH: RefCell<CString> = RefCell::default();
}

/// The captures that are under way.
static OPEN: Mutex<Vec<&'static Capture>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub enum Action {
    Work(Work),
    Record(&'static Event),
    Wait(&'static Event),
}

impl Action {
    pub fn queue_on(self, queue: &Queue) {
        match self {
            Self::Work(work) => drop(queue.push(work, None)),
            Self::Record(event) => {
                let done = queue.push(Work::Nothing, None);
                *lock(&event.record) = Record::Queued(done);
            }
            Self::Wait(event) => {
                let Record::Queued(done) = lock(&event.record).clone() else { panic!("the event is in a capture") };
                queue.push(Work::Nothing, Some(done));
            }
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Work(Work::Kernel(_)) => "kernel",
            Self::Work(Work::Host { .. }) => "host",
            Self::Work(Work::WaitForValue { .. }) => "gate",
            Self::Work(_) => "copy",
            Self::Record(_) => "record",
            Self::Wait(_) => "wait",
        }
    }
}

/// A `CUgraphNode`: its place in its graph, plus one.
type NodeHandle = usize;

#[derive(Clone)]
struct Node {
    action: Action,
    after: Vec<NodeHandle>,
}

/// A `CUgraph`, whether or not its capture has ended.
pub struct Capture {
    id: u64,
    mode: c_int,
    thread: ThreadId,
    nodes: Mutex<Vec<Node>>,
    objects: Mutex<Vec<Arc<UserObject>>>,
    /// The one that began it comes first.
    streams: Mutex<Vec<&'static Stream>>,
    is_invalid: AtomicBool,
}

impl Capture {
    /// Spoils the capture, and returns `status`.
    pub fn invalidate(&self, status: c_int) -> c_int {
        self.is_invalid.store(true, Relaxed);
        status
    }

    fn add(&self, action: Action, after: &[NodeHandle]) -> Result<NodeHandle> {
        ensure(!self.is_invalid.load(Relaxed), STREAM_CAPTURE_INVALIDATED)?;
        let mut nodes = lock(&self.nodes);
        let distinct = BTreeSet::from_iter(after);
        ensure(distinct.len() == after.len() && after.iter().all(|it| (1..=nodes.len()).contains(it)), INVALID_VALUE)?;
        nodes.push(Node { action, after: after.into() });
        Ok(nodes.len())
    }

    /// These nodes, and all that they wait for.
    fn ancestors(&self, tips: &[NodeHandle]) -> BTreeSet<NodeHandle> {
        let mut found = BTreeSet::from_iter(tips.iter().copied());
        for (place, node) in lock(&self.nodes).iter().enumerate().rev() {
            if found.contains(&(place + 1)) {
                found.extend(&node.after);
            }
        }
        found
    }
}

/// The nodes that a stream's next one will wait for.
#[derive(Clone)]
pub struct Frontier {
    pub capture: &'static Capture,
    tips: Vec<NodeHandle>,
}

impl Frontier {
    pub fn extend(&mut self, action: Action) -> Result<()> {
        self.tips = vec![self.capture.add(action, &self.tips)?];
        Ok(())
    }

    /// Makes `stream` wait for these nodes, which takes it into their capture.
    pub fn join(self, stream: &'static Stream) -> Result<()> {
        ensure(lock(&OPEN).iter().any(|open| open.id == self.capture.id), CAPTURED_EVENT)?;
        let mut frontier = lock(&stream.frontier);
        let Some(own) = &mut *frontier else {
            lock(&self.capture.streams).push(stream);
            *frontier = Some(self);
            return Ok(());
        };
        ensure(own.capture.id == self.capture.id, STREAM_CAPTURE_MERGE)?;
        own.tips.extend(self.tips);
        own.tips.sort_unstable();
        own.tips.dedup();
        Ok(())
    }
}

/// Refuses a call that allocates or waits, if a capture forbids this thread that.
pub fn refuse_unsafe_call() -> Result<()> {
    let forbids = |capture: &&&Capture| match MODE.get() {
        RELAXED => false,
        _ if capture.thread == thread::current().id() => capture.mode != RELAXED,
        mode => mode == GLOBAL && capture.mode == GLOBAL,
    };
    lock(&OPEN).iter().find(forbids).map_or(Ok(()), |capture| Err(capture.invalidate(STREAM_CAPTURE_UNSUPPORTED)))
}

/// Refuses work that would wait for a stream that is being captured.
pub fn refuse_implicit_wait(queue: &Queue) -> Result<()> {
    let is_awaited = |capture: &&&Capture| lock(&capture.streams).iter().any(|it| queue.synchronizes_with(&it.queue));
    lock(&OPEN).iter().find(is_awaited).map_or(Ok(()), |capture| Err(capture.invalidate(STREAM_CAPTURE_IMPLICIT)))
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut c_int) -> c_int {
    *mode = MODE.replace(*mode);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: StreamHandle, mode: c_int) -> c_int {
    static IDS: AtomicU64 = AtomicU64::new(1);
    export(|| {
        let stream = stream.get()?;
        let mut frontier = lock(&stream.frontier);
        ensure(frontier.is_none(), ILLEGAL_STATE)?;
        let capture = handle(Capture {
            id: IDS.fetch_add(1, Relaxed),
            mode,
            thread: thread::current().id(),
            nodes: Mutex::default(),
            objects: Mutex::default(),
            streams: vec![stream].into(),
            is_invalid: false.into(),
        });
        *frontier = Some(Frontier { capture, tips: Vec::new() });
        lock(&OPEN).push(capture);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: StreamHandle, out: Out<'_, &Capture>) -> c_int {
    answer(out, || {
        let stream = stream.get()?;
        let Frontier { capture, tips } = lock(&stream.frontier).clone().ok_or(ILLEGAL_STATE)?;
        let streams = lock(&capture.streams).clone();
        ensure(std::ptr::eq(streams[0], stream), STREAM_CAPTURE_UNMATCHED)?;
        lock(&OPEN).retain(|open| open.id != capture.id);
        let ends = Vec::from_iter(streams.iter().filter_map(|it| lock(&it.frontier).take()).flat_map(|it| it.tips));
        ensure(!capture.is_invalid.load(Relaxed), STREAM_CAPTURE_INVALIDATED)?;
        ensure(capture.ancestors(&tips).is_superset(&BTreeSet::from_iter(ends)), STREAM_CAPTURE_UNJOINED)?;
        let describe =
            |node: &Node| format!("{}{:?}", node.action.name(), Vec::from_iter(node.after.iter().map(|it| it - 1)));
        let text = Vec::from_iter(lock(&capture.nodes).iter().map(describe)).join(" ");
        LAST_GRAPH.set(CString::new(text).expect("it has no zero"));
        Ok(capture)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: StreamHandle,
    status: &mut c_int,
    id: Option<&mut u64>,
    graph: Option<&mut *const Capture>,
    tips: Option<&mut *const NodeHandle>,
    count: Option<&mut usize>,
) -> c_int {
    export(|| {
        let frontier = lock(&stream.get()?.frontier);
        *status = frontier.as_ref().map_or(0, |it| 1 + c_int::from(it.capture.is_invalid.load(Relaxed)));
        let Some(frontier) = frontier.as_ref().filter(|_| *status == 1) else { return Ok(()) };
        id.into_iter().for_each(|id| *id = frontier.capture.id);
        graph.into_iter().for_each(|graph| *graph = frontier.capture);
        tips.into_iter().for_each(|tips| *tips = frontier.tips.as_ptr());
        count.into_iter().for_each(|count| *count = frontier.tips.len());
        Ok(())
    })
}

/// # Safety
/// `first` points to `count` nodes, if there are any.
unsafe fn nodes<'a>(first: *const NodeHandle, count: usize) -> &'a [NodeHandle] {
    // SAFETY: passed on from the caller.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddEventRecordNode(
    out: Out<'_, NodeHandle>,
    graph: &Capture,
    after: *const NodeHandle,
    count: usize,
    event: &'static Event,
) -> c_int {
    // SAFETY: passed on from the caller.
    answer(out, || graph.add(Action::Record(event), unsafe { nodes(after, count) }))
}

#[repr(C)]
struct HostCall {
    function: extern "C" fn(*mut c_void),
    argument: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddHostNode(
    out: Out<'_, NodeHandle>,
    graph: &Capture,
    after: *const NodeHandle,
    count: usize,
    &HostCall { function, argument }: &HostCall,
) -> c_int {
    // SAFETY: passed on from the caller.
    answer(out, || graph.add(Action::Work(Work::Host { function, argument }), unsafe { nodes(after, count) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphRetainUserObject(
    graph: &Capture,
    object: *const UserObject,
    references: c_uint,
    flags: c_uint,
) -> c_int {
    assert_eq!((references, flags), (1, 0), "the mock makes one new reference at a time");
    // SAFETY: the caller has a reference, and the graph gets another.
    lock(&graph.objects).push(unsafe {
        Arc::increment_strong_count(object);
        Arc::from_raw(object)
    });
    0
}

/// A `CUgraphExec`.
struct Executable {
    nodes: Vec<Node>,
    objects: Mutex<Vec<Arc<UserObject>>>,
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(out: Out<'_, &Executable>, graph: &Capture, _flags: u64) -> c_int {
    let objects = lock(&graph.objects).clone().into();
    answer(out, || Ok(handle(Executable { nodes: lock(&graph.nodes).clone(), objects })))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(graph: &Executable, stream: StreamHandle) -> c_int {
    let release = Action::Work(Work::Release(lock(&graph.objects).clone()));
    let actions = graph.nodes.iter().map(|node| node.action.clone());
    export(|| actions.chain([release]).try_for_each(|action| stream.get()?.submit(action)))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: &Capture) -> c_int {
    lock(&graph.objects).clear();
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(graph: &Executable) -> c_int {
    lock(&graph.objects).clear();
    0
}
