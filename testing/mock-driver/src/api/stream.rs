//! Streams and events.

use std::ffi::{c_int, c_uint};
use std::sync::{Arc, Mutex, OnceLock};

use super::capture::{self, Action, Frontier};
use super::queue::{Done, Kind, Queue, Work};
use super::status::*;
use super::{Out, answer, device, export, handle};
use crate::gpu::{GPUS, space};
use crate::lock;

/// The flag of an event's record or wait that a graph makes when it runs.
const EXTERNAL: c_uint = 1;

pub struct Stream {
    pub queue: Arc<Queue>,
    /// Where it is in a capture.
    pub frontier: Mutex<Option<Frontier>>,
}

/// A `CUstream`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct StreamHandle(*const Stream);

impl StreamHandle {
    pub fn get(self) -> Result<&'static Stream> {
        static LEGACY: [OnceLock<Stream>; GPUS] = [const { OnceLock::new() }; GPUS];
        thread_local! {
            static PER_THREAD: [OnceLock<&'static Stream>; GPUS] = Default::default();
        }
        let stream = match self.0.addr() {
            0 | 1 => device::current().map(|gpu| LEGACY[gpu].get_or_init(|| Stream::new(gpu, Kind::Legacy)))?,
            2 => {
                let gpu = device::current()?;
                PER_THREAD.with(|own| *own[gpu].get_or_init(|| handle(Stream::new(gpu, Kind::Blocking))))
            }
            // SAFETY: any other handle is from `cuStreamCreate`, and is never freed.
            _ => unsafe { &*self.0 },
        };
        device::check(stream.queue.gpu).map(|()| stream)
    }
}

impl Stream {
    fn new(gpu: usize, kind: Kind) -> Self {
        Self { queue: Queue::new(gpu, kind), frontier: Mutex::default() }
    }

    /// Queues the action, or captures it.
    pub fn submit(&self, action: Action) -> Result<()> {
        match &mut *lock(&self.frontier) {
            Some(frontier) => frontier.extend(action),
            None => capture::refuse_implicit_wait(&self.queue).map(|()| action.queue_on(&self.queue)),
        }
    }

    /// Stands for all that the stream must do before it is idle. That cannot be asked during a capture.
    pub fn tail(&self) -> Result<Done> {
        if let Some(frontier) = &*lock(&self.frontier) {
            return Err(frontier.capture.invalidate(STREAM_CAPTURE_UNSUPPORTED));
        }
        Ok(self.queue.last())
    }
}

pub struct Event {
    pub gpu: usize,
    pub record: Mutex<Record>,
}

/// What an event stands for.
#[derive(Clone)]
pub enum Record {
    Queued(Done),
    Captured(Frontier),
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: Out<'_, &Stream>, flags: c_uint) -> c_int {
    let kind = if flags & 1 == 1 { Kind::NonBlocking } else { Kind::Blocking };
    answer(out, || Ok(handle(Stream::new(device::current()?, kind))))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: StreamHandle) -> c_int {
    export(|| stream.get().map(|stream| stream.queue.close()))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: StreamHandle) -> c_int {
    export(|| {
        capture::refuse_unsafe_call()?;
        stream.get()?.tail()?.wait();
        stream.get().map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: StreamHandle) -> c_int {
    export(|| {
        capture::refuse_unsafe_call()?;
        ensure(stream.get()?.tail()?.get().is_some(), NOT_READY)?;
        stream.get().map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitValue32_v2(stream: StreamHandle, address: u64, value: u32, flags: c_uint) -> c_int {
    const EQUAL: c_uint = 1;
    export(|| {
        let region = space::find(address).filter(|_| flags == EQUAL).ok_or(INVALID_VALUE)?;
        let word = region.host_address(address).expose_provenance();
        stream.get()?.submit(Action::Work(Work::WaitForValue { word, value }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: Out<'_, &Event>, _flags: c_uint) -> c_int {
    answer(out, || Ok(handle(Event { gpu: device::current()?, record: Record::Queued(Arc::new(().into())).into() })))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: &Event) -> c_int {
    export(|| device::check(event.gpu))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: &Event) -> c_int {
    export(|| {
        capture::refuse_unsafe_call()?;
        let has_passed = match &*lock(&event.record) {
            Record::Queued(done) => done.get().is_some(),
            Record::Captured(frontier) => return Err(frontier.capture.invalidate(CAPTURED_EVENT)),
        };
        device::check(event.gpu).and(ensure(has_passed, NOT_READY))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecordWithFlags(event: &'static Event, stream: StreamHandle, flags: c_uint) -> c_int {
    export(|| {
        let stream = stream.get()?;
        ensure(stream.queue.gpu == event.gpu, INVALID_HANDLE)?;
        let frontier = lock(&stream.frontier).clone();
        match frontier {
            None if flags == EXTERNAL => Err(ILLEGAL_STATE),
            Some(frontier) if flags != EXTERNAL => {
                *lock(&event.record) = Record::Captured(frontier);
                Ok(())
            }
            _ => stream.submit(Action::Record(event)),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: StreamHandle, event: &'static Event, flags: c_uint) -> c_int {
    export(|| {
        let stream = stream.get()?;
        let record = lock(&event.record).clone();
        let own = lock(&stream.frontier).clone();
        match (record, own) {
            (Record::Captured(frontier), _) => frontier.join(stream),
            (_, None) if flags == EXTERNAL => Err(ILLEGAL_STATE),
            (_, Some(own)) if flags != EXTERNAL => Err(own.capture.invalidate(STREAM_CAPTURE_ISOLATION)),
            _ => stream.submit(Action::Wait(event)),
        }
    })
}
