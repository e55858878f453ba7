//! A rank's communicator, which makes calls and keeps their arrays until the runtime is done with them.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use tutti_cuda::Device;
use tutti_gpu::{Gpu, cuda_error};
use tutti_plan::{Collective, Task};
use tutti_runtime::{self as runtime, Drive, Error, ErrorKind, Options, Status, Work};

use crate::call::{Arguments, Call, Layout, staging};
use crate::error::{exception, invalid, natural};
use crate::lock::locked;
use crate::request::{Flight, Flights, Received, Request, received};
use crate::settings::{self, Overrides};
use crate::waiting::{self, Until};
use crate::{exit, gpu, ids, objects};

#[pyclass(frozen, weakref, module = "tutti_ccl._native")]
pub struct Communicator {
    #[pyo3(get)]
    pub rank: usize,
    #[pyo3(get)]
    pub size: usize,
    /// Nothing once it is closed.
    inner: Mutex<Option<runtime::Communicator>>,
    gpu: Mutex<Option<Arc<Gpu>>>,
    flights: Mutex<Flights>,
    calls: AtomicU64,
}

#[pymethods]
impl Communicator {
    #[staticmethod]
    fn from_env(py: Python<'_>, overrides: Overrides) -> PyResult<Self> {
        let settings = settings::load(&overrides)?;
        Self::start_up(py, move || runtime::Communicator::from_env(&settings))
    }

    #[staticmethod]
    fn join(py: Python<'_>, id: &[u8], rank: i64, size: i64, overrides: Overrides) -> PyResult<Self> {
        let id = ids::parse(id)?;
        let settings = settings::load(&overrides)?;
        let rank = natural("rank", rank)?;
        let size = natural("size", size)?;
        Self::start_up(py, move || runtime::Communicator::join(&id, rank, size, &settings))
    }

    fn split(&self, py: Python<'_>, color: Option<i64>, key: i64) -> PyResult<Option<Self>> {
        let color = color.map(|color| natural("color", color)).transpose()?;
        Ok(self.together(py, move |inner| inner.split(color, key))?.map(Self::new))
    }

    fn shrink(&self, py: Python<'_>, excluded: Vec<i64>) -> PyResult<Self> {
        let excluded: Vec<_> = excluded.iter().map(|&it| natural("an excluded rank", it)).collect::<PyResult<_>>()?;
        self.together(py, move |inner| inner.shrink(&excluded)).map(Self::new)
    }

    fn recover(&self, py: Python<'_>) -> PyResult<(Self, Vec<usize>)> {
        self.together(py, runtime::Communicator::recover).map(|(inner, former)| (Self::new(inner), former))
    }

    fn set_timeout(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let inner = self.inner()?;
        let timeout = waiting::duration(seconds)?;
        py.detach(|| inner.set_timeout(timeout)).map_err(exception)
    }

    /// The timeout in seconds that has run out on this rank, if one has.
    fn expired_timeout(&self) -> Option<f64> {
        Some(locked(&self.inner).as_ref()?.expired_timeout()?.as_secs_f64())
    }

    fn spans_hosts(&self) -> PyResult<bool> {
        Ok(self.inner()?.spans_hosts())
    }

    fn abort(&self, py: Python<'_>) {
        if let (Ok(inner), gpu) = (self.inner(), self.gpu()) {
            py.detach(|| gpu.map_or_else(|| inner.abort(), |gpu| gpu.abort()));
        }
        self.sweep();
    }

    /// Like `abort`, when the program has not asked for it. Streams with failed calls stay held.
    fn cancel(&self, py: Python<'_>) {
        if let Ok(inner) = self.inner() {
            py.detach(|| inner.cancel());
        }
        self.sweep();
    }

    fn error(&self, py: Python<'_>) -> Option<PyErr> {
        let gpu = self.gpu();
        let error = |inner: runtime::Communicator| gpu.map_or_else(|| inner.error(), |gpu| gpu.error());
        self.inner().map_or_else(Some, |inner| py.detach(|| error(inner)).map(exception))
    }

    /// Gives this rank a GPU, by default the thread's current one. All ranks call it.
    fn attach(&self, py: Python<'_>, device: Option<i64>) -> PyResult<()> {
        if self.gpu().is_some() {
            return Err(exception(Error::new(ErrorKind::Usage, "the communicator has a GPU already")));
        }
        let ordinal = device.map(|device| natural("device", device)).transpose()?;
        let device = ordinal.map_or_else(Device::current, Device::new).map_err(cuda_error);
        // The other ranks are waiting for this one, so its failure must be theirs.
        let gpu = self.together(py, |inner| Gpu::attach(inner, device.map_err(|error| inner.fail(error))?))?;
        *locked(&self.gpu) = Some(Arc::new(gpu));
        Ok(())
    }

    /// Queues calls on the first of `streams`, after all that is on any of them.
    fn enqueue(&self, py: Python<'_>, calls: Vec<Py<Call>>, streams: Vec<usize>) -> PyResult<()> {
        let inner = self.inner()?;
        let gpu = self.gpu().ok_or_else(|| invalid("the communicator has no GPU"))?;
        if calls.iter().any(|call| call.get().touches(false)) {
            return Err(invalid("an array is in host memory, but a call on a GPU needs all of its arrays there"));
        }
        self.calls.fetch_add(calls.len() as u64, Ordering::Relaxed);
        // SAFETY: the calls' sizes have been checked. As in CUDA itself, the program answers for its streams, and for
        // its arrays until the stream has passed them.
        py.detach(|| unsafe { gpu::enqueue(&inner, &gpu, calls.iter().map(|call| &call.get().work), &streams) })
            .map_err(exception)
    }

    /// Waits for all that is queued on the GPU, if there is one.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.gpu().map_or(Ok(()), |gpu| self.together(py, move |_| gpu.finish()))
    }

    /// Like `finish`, but raises only for work that was spoilt, and only if the program does not know of that.
    fn finish_own_work(&self, py: Python<'_>) -> PyResult<()> {
        self.gpu().map_or(Ok(()), |gpu| self.together(py, move |_| gpu.finish_own_work()))
    }

    /// Gives the GPU up, for an exit. If it `waits`, the work that is queued there may end first.
    fn detach_gpu(&self, py: Python<'_>, waits: bool) -> PyResult<()> {
        if let Some(gpu) = self.gpu().filter(|_| waits) {
            waiting::aside(py, Until::SecondCtrlC, move || gpu.let_work_end())?;
        }
        let gpu = locked(&self.gpu).take();
        py.detach(|| drop(gpu));
        Ok(())
    }

    /// Cancels the open receives, delivers the other work, and leaves. Streams with failed calls stay held.
    ///
    /// What is unfinished after `limit` seconds is aborted, unless it `may_go_on` in the background and there is no
    /// GPU. Returns whether all work has ended.
    fn close(&self, py: Python<'_>, limit: Option<f64>, may_go_on: bool) -> PyResult<bool> {
        let Ok(inner) = self.inner() else { return Ok(true) };
        let deadline = limit.map(waiting::duration).transpose()?.map(|limit| Instant::now() + limit);
        let is_late = || deadline.is_some_and(|deadline| Instant::now() >= deadline);
        let attempt = |slice| if inner.close_within(slice) { Some(true) } else { is_late().then_some(false) };
        match waiting::repeat(py, Until::SecondCtrlC, attempt)? {
            Some(true) => {}
            Some(false) if may_go_on && self.gpu().is_none() => {
                self.deliver_in_background();
                return Ok(false);
            }
            _ => py.detach(|| inner.cancel()),
        }
        let remains = self.take_remains();
        let flights = py.detach(move || remains.map(Remains::leave));
        drop(flights);
        py.detach(|| drop(inner));
        Ok(true)
    }

    /// How many calls have been made.
    #[getter]
    fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    /// Describes a collective.
    #[pyo3(signature = (collective, input, output, op, root, input_blocks=None, output_blocks=None))]
    #[expect(clippy::too_many_arguments, reason = "one form for all collectives")]
    fn collective<'py>(
        &self,
        collective: usize,
        input: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        op: &Bound<'py, PyAny>,
        root: i64,
        input_blocks: Option<&Bound<'py, PyAny>>,
        output_blocks: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Call> {
        let collective = *Collective::ALL.get(collective).ok_or_else(no_such_collective)?;
        let rank = self.rank as u32;
        let ranks = self.size as u32;
        let root = (u32::try_from(root).ok().filter(|&root| root < ranks))
            .ok_or_else(|| invalid(format!("{collective}: root is {root}, but there are {ranks} ranks")))?;
        let layout = |blocks: Option<_>| blocks.map(|blocks| Layout::parse(blocks, self.size)).transpose();
        let input_blocks = layout(input_blocks)?;
        let output_blocks = layout(output_blocks)?;
        Arguments { task: Task { collective, ranks, rank, root }, input, output, op, input_blocks, output_blocks }
            .bind()
    }

    /// Makes a call and waits for it.
    fn run(&self, py: Python<'_>, call: Py<Call>) -> PyResult<Received> {
        let described = call.get();
        if !matches!(described.work, Work::Collective(_)) || described.touches(true) || !described.copies.is_empty() {
            return self.run_all(py, vec![call], None);
        }
        // SAFETY: `call` keeps the arrays.
        unsafe { self.run_work(py, &described.work) }.map(|_| None)
    }

    /// Makes calls together and waits for them all. A `timeout` in seconds replaces the communicator's.
    #[pyo3(signature = (calls, timeout=None))]
    fn run_all(&self, py: Python<'_>, calls: Vec<Py<Call>>, timeout: Option<f64>) -> PyResult<Received> {
        let inner = self.inner()?;
        let timeout = timeout.map(waiting::duration).transpose()?;
        // SAFETY: `calls` outlives the wait, which ends with an outcome or an abort.
        let requests = unsafe { self.launch(py, &inner, &calls, Drive::Caller, timeout) }?;
        Ok(received(&calls, wait(py, &inner, &requests)?))
    }

    /// Calls `steps`, which makes several calls, so that no signal handler runs between them.
    fn uninterrupted(&self, py: Python<'_>, steps: Py<PyAny>) -> PyResult<()> {
        self.together(py, move |_| {
            // A new thread has its parent's mode, but all ranks must get the same bits.
            let _mode = tutti_reduce::DefaultFloatMode::enter();
            Ok(Python::attach(|py| steps.call0(py).map(drop)))
        })?
    }

    /// A collective of bytes whose lengths only their senders know.
    fn exchange_bytes<'py>(
        &self,
        py: Python<'py>,
        collective: usize,
        data: &[u8],
        lengths: Vec<usize>,
        root: i64,
    ) -> PyResult<objects::Parts<'py>> {
        let collective = *Collective::ALL.get(collective).ok_or_else(no_such_collective)?;
        objects::collective(py, self, collective, natural("root", root)?, data, lengths)
    }

    /// Receives a length, and then that many bytes.
    fn receive_bytes<'py>(
        &self,
        py: Python<'py>,
        source: Option<i64>,
        tag: Option<i64>,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let source = source.map(|source| natural("source", source)).transpose()?;
        objects::receive(py, self, source, tag.map(|tag| natural("tag", tag)).transpose()?)
    }

    /// Starts calls in the background. A `timeout` in seconds replaces the communicator's.
    #[pyo3(signature = (calls, timeout=None))]
    fn start(this: Bound<'_, Self>, calls: Vec<Py<Call>>, timeout: Option<f64>) -> PyResult<Request> {
        let py = this.py();
        let own = this.get();
        let inner = own.inner()?;
        let timeout = timeout.map(waiting::duration).transpose()?;
        // SAFETY: the flight stays in `flights` until it has ended, or the communicator has been aborted.
        let requests = unsafe { own.launch(py, &inner, &calls, Drive::Background, timeout) }?;
        let flight = Arc::new(Flight { requests, calls });
        locked(&own.flights).kept.push_back(flight.clone());
        own.sweep();
        if let Err(closed) = own.inner() {
            // Another thread closed the communicator meanwhile, and did not see this flight.
            py.detach(|| inner.cancel());
            return Err(closed);
        }
        Ok(Request::new(this.unbind(), flight))
    }
}

impl Communicator {
    fn new(inner: runtime::Communicator) -> Self {
        // SAFETY: a call holds its arrays, and is leaked if the interpreter ends before it.
        unsafe { inner.close_at_exit() };
        let rank = inner.rank();
        let size = inner.size();
        let (gpu, flights, calls) = Default::default();
        Self { rank, size, inner: Mutex::new(Some(inner)), gpu, flights, calls }
    }

    fn inner(&self) -> PyResult<runtime::Communicator> {
        let inner = locked(&self.inner).clone();
        inner.ok_or_else(|| exception(Error::closed()))
    }

    fn gpu(&self) -> Option<Arc<Gpu>> {
        locked(&self.gpu).clone()
    }

    /// Lets go of the arrays of work that has ended.
    pub fn sweep(&self) {
        let ended = locked(&self.flights).sweep();
        drop(ended);
    }

    fn start_up(
        py: Python<'_>,
        join: impl FnOnce() -> runtime::Result<runtime::Communicator> + Send + 'static,
    ) -> PyResult<Self> {
        let joined = waiting::aside(py, Until::Exception, join)?.expect("only an exception ends this wait early");
        joined.map(Self::new).map_err(exception)
    }

    /// Runs a step that other ranks take part in.
    fn together<T: Send + 'static>(
        &self,
        py: Python<'_>,
        step: impl FnOnce(&runtime::Communicator) -> runtime::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let inner = self.inner()?;
        waiting::aside(py, Until::SecondCtrlC, move || step(&inner))?
            .ok_or_else(|| self.give_up(py))?
            .map_err(exception)
    }

    /// Aborts the communicator after a second Ctrl-C, and returns the error for the call that was waited for.
    pub fn give_up(&self, py: Python<'_>) -> PyErr {
        self.inner().map_or_else(|closed| closed, |inner| give_up(py, &inner))
    }

    /// Makes a call in host memory, and waits for it.
    ///
    /// # Safety
    /// Its buffers must be valid until this returns.
    #[inline]
    pub unsafe fn run_work(&self, py: Python<'_>, work: &Work) -> PyResult<Status> {
        /// The work's pointers are as good on any thread.
        struct Shared<'w>(&'w Work);
        // SAFETY: as said.
        unsafe impl Sync for Shared<'_> {}

        let inner = self.inner()?;
        let work = &Shared(work);
        self.calls.fetch_add(1, Ordering::Relaxed);
        // SAFETY: passed on from the caller; the wait ends with an outcome or an abort.
        let unfinished = py.detach(|| unsafe {
            let &Shared(work) = { work };
            match work {
                Work::Collective(call) => inner.begin(call, false),
                message => inner.start(message.clone(), Drive::Caller).map(Some),
            }
        });
        unfinished.map_err(exception)?.map_or(Ok(Status::default()), |request| wait(py, &inner, &[request]))
    }

    fn take_remains(&self) -> Option<Remains> {
        let inner = locked(&self.inner).take()?;
        Some(Remains { inner, gpu: locked(&self.gpu).take(), flights: std::mem::take(&mut locked(&self.flights)) })
    }

    /// Starts all of `calls`, or none if one is refused.
    ///
    /// # Safety
    /// `calls` must live until the requests have ended or the communicator has been aborted.
    unsafe fn launch(
        &self,
        py: Python<'_>,
        inner: &runtime::Communicator,
        calls: &[Py<Call>],
        drive: Drive,
        timeout: Option<Duration>,
    ) -> PyResult<Vec<runtime::Request>> {
        if calls.iter().any(|call| call.get().touches(true)) {
            return Err(invalid("an array is on a GPU, so the call needs a stream: use attach().on(stream)"));
        }
        if calls.len() > 1 {
            calls.iter().try_for_each(|call| inner.check(&call.get().work)).map_err(exception)?;
        }
        self.calls.fetch_add(calls.len() as u64, Ordering::Relaxed);
        // SAFETY: passed on from the caller. After the check only a failure of the communicator stops the loop, and
        // that ends the requests before it.
        let start = |at: usize| unsafe {
            inner.start_with(calls[at].get().work.clone(), drive, Options { timeout, staging: staging(calls, at) })
        };
        py.detach(|| (0..calls.len()).map(start).collect::<runtime::Result<_>>()).map_err(exception)
    }
}

fn no_such_collective() -> PyErr {
    invalid("there is no such collective")
}

/// Waits for a blocking call. If Ctrl-C ends the wait, the call is half made and its arrays must be given back, so the
/// communicator is aborted.
fn wait(py: Python<'_>, inner: &runtime::Communicator, requests: &[runtime::Request]) -> PyResult<Status> {
    let outcome = match waiting::outcome(requests) {
        None => waiting::repeat(py, Until::SecondCtrlC, |slice| waiting::outcome_within(requests, slice)),
        ended => Ok(ended),
    };
    outcome.inspect_err(|_| py.detach(|| inner.cancel()))?.ok_or_else(|| give_up(py, inner))?.map_err(exception)
}

fn give_up(py: Python<'_>, inner: &runtime::Communicator) -> PyErr {
    py.detach(|| inner.cancel());
    exception(Error::blaming(inner.rank(), ErrorKind::Aborted, "a second Ctrl-C has aborted the communicator"))
}

/// All that a communicator holds.
struct Remains {
    inner: runtime::Communicator,
    gpu: Option<Arc<Gpu>>,
    flights: Flights,
}

impl Remains {
    /// The work must have ended. Returns its arrays, to be dropped when the interpreter is attached.
    fn leave(self) -> Flights {
        // A GPU leaves when its kernels have ended.
        if self.gpu.is_none() {
            self.inner.leave();
        }
        self.flights
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.deliver_in_background();
    }
}

impl Communicator {
    /// Closes it without waiting. The rank leaves when its work has been delivered.
    fn deliver_in_background(&self) {
        let Some(remains) = self.take_remains() else { return };
        // The runtime delivers the work or gives it up when the process exits, and needs its arrays until then.
        let remains = ManuallyDrop::new(remains);
        if exit::is_exiting() {
            return;
        }
        if remains.inner.close_within(Duration::ZERO) {
            let flights = Python::try_attach(|py| py.detach(|| ManuallyDrop::into_inner(remains).leave()));
            return drop(flights);
        }
        // The program may be on its way to an exit with a failure, which must not wait. Without a thread, the same
        // holds.
        let _ = runtime::spawn("tutti-closing", move || {
            while !remains.inner.close_within(Duration::MAX) {}
            ManuallyDrop::into_inner(remains).leave();
        });
    }
}
