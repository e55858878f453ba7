//! A rank's communicator, which makes calls and keeps their arrays until the runtime is done with them.

use std::mem::ManuallyDrop;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use tutti_core::{Collective, Drive, Error, ErrorKind, Grouped, Options, Queued, Requests, Status, Work};
use tutti_cuda::{Device, Stream};

use crate::call::{Arguments, Batch, Call, Compression, parse_layout};
use crate::error::{exception, invalid, natural};
use crate::flights::{Flight, Flights, Received, last_received, received};
use crate::lock::locked;
use crate::settings::{self, Overrides};
use crate::waiting::{self, Until};
use crate::{counted, exit, ids, objects, stacks};

#[pyclass(frozen, weakref, module = "tutti_ccl._native")]
pub struct Communicator {
    #[pyo3(get)]
    pub rank: usize,
    #[pyo3(get)]
    pub size: usize,
    /// Nothing once it is closed.
    inner: Mutex<Option<tutti_core::Communicator>>,
    flights: Mutex<Flights>,
    calls: AtomicU64,
}

#[pymethods]
impl Communicator {
    #[staticmethod]
    fn from_env(py: Python<'_>, overrides: Overrides) -> PyResult<Self> {
        let settings = settings::load(&overrides)?;
        Self::start_up(py, move || tutti_core::Communicator::from_env(&settings))
    }

    #[staticmethod]
    #[pyo3(signature = (id, rank, size, overrides, relatives=Vec::new()))]
    fn join(
        py: Python<'_>,
        id: &[u8],
        rank: i64,
        size: i64,
        overrides: Overrides,
        relatives: Vec<Py<Self>>,
    ) -> PyResult<Self> {
        // The largest is the likeliest to have all the new communicator's ranks.
        let open = relatives.iter().filter_map(|relative| relative.get().inner().ok());
        let relative = open.filter(|it| !it.has_failed()).max_by_key(tutti_core::Communicator::size);
        let id = ids::parse(id)?;
        let settings = settings::load(&overrides)?;
        let rank = natural("rank", rank)?;
        let size = natural("size", size)?;
        Self::start_up(py, move || tutti_core::Communicator::join_beside(relative.as_ref(), &id, rank, size, &settings))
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
        self.together(py, tutti_core::Communicator::recover).map(|(inner, former)| (Self::new(inner), former))
    }

    fn grow(&self, py: Python<'_>, size: i64, id: Option<&[u8]>) -> PyResult<Self> {
        let size = natural("size", size)?;
        let id = id.map(ids::parse).transpose()?;
        self.together(py, move |inner| inner.grow(size, id)).map(Self::new)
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

    fn set_name(&self, name: &str) -> PyResult<()> {
        self.inner()?.set_name(name).map_err(exception)
    }

    /// Each rank, its seconds of delay, its recent cost and whether it is slow.
    fn stragglers(&self, py: Python<'_>) -> PyResult<Vec<(usize, f64, f64, bool)>> {
        let inner = self.inner()?;
        let ranking = py.detach(move || inner.stragglers()).map_err(exception)?;
        Ok(ranking.iter().map(|it| (it.rank, it.delayed_others.as_secs_f64(), it.recent_cost, it.is_slow)).collect())
    }

    fn spans_hosts(&self) -> PyResult<bool> {
        Ok(self.inner()?.spans_hosts())
    }

    fn abort(&self, py: Python<'_>) {
        if let Ok(inner) = self.inner() {
            py.detach(|| inner.abort());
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
        self.inner().map_or_else(Some, |inner| py.detach(|| inner.error()).map(exception))
    }

    /// Gives this rank a GPU, by default the thread's current one. All ranks call it.
    fn attach(&self, py: Python<'_>, device: Option<i64>) -> PyResult<()> {
        let ordinal = device.map(|device| natural("device", device)).transpose()?;
        let device = ordinal.map_or_else(Device::current, Device::new);
        self.together(py, |inner| inner.attach(device, None))
    }

    /// Queues calls on the first of `streams`, after all that is on any of them.
    fn enqueue(&self, py: Python<'_>, calls: Vec<Py<Call>>, streams: Vec<usize>) -> PyResult<()> {
        let inner = self.inner()?;
        if calls.iter().any(|call| call.get().touches(false)) {
            return Err(invalid("an array is in host memory, but a call on a GPU needs all of its arrays there"));
        }
        self.calls.fetch_add(calls.len() as u64, Ordering::Relaxed);
        let enqueue = || {
            let work: Vec<_> = calls.iter().map(|call| Queued::from(call.get().work.clone())).collect();
            // SAFETY: the calls' sizes have been checked. As in CUDA itself, the program answers for its streams, and
            // for its arrays until the stream has passed them.
            unsafe {
                let stream = |&raw| Stream::from_raw(std::ptr::with_exposed_provenance_mut(raw));
                inner.enqueue(&work, &streams.iter().map(stream).collect::<Vec<_>>())
            }
        };
        py.detach(enqueue).map_err(exception)
    }

    /// Waits for all that is queued on the GPU, if there is one.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.with_gpu().map_or(Ok(()), |_| self.together(py, tutti_core::Communicator::finish))
    }

    /// Like `finish`, but raises only for work that was spoilt, and only if the program does not know of that.
    fn finish_own_work(&self, py: Python<'_>) -> PyResult<()> {
        self.with_gpu().map_or(Ok(()), |_| self.together(py, tutti_core::Communicator::finish_own_work))
    }

    /// Gives the GPU up, for an exit. If it `waits`, the work that is queued there may end first.
    fn detach_gpu(&self, py: Python<'_>, waits: bool) -> PyResult<()> {
        let Some(inner) = self.with_gpu() else { return Ok(()) };
        if waits {
            let inner = inner.clone();
            waiting::aside(py, Until::SecondCtrlC, move || inner.let_gpu_work_end())?;
        }
        py.detach(move || inner.detach());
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
            Some(false) if may_go_on && !inner.has_gpu() => {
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
    #[pyo3(signature = (collective, input, output, op, root, input_blocks=None, output_blocks=None, compression=None, residual=None))]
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
        compression: Option<&Bound<'py, PyAny>>,
        residual: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Call> {
        let collective = *Collective::ALL.get(collective).ok_or_else(no_such_collective)?;
        let task = tutti_core::task(collective, natural("root", root)?, self.rank, self.size).map_err(exception)?;
        let layout = |name, blocks: Option<_>| {
            let name = if collective == Collective::Alltoallv { name } else { "blocks" };
            blocks.map(|blocks| parse_layout(name, blocks, self.size)).transpose()
        };
        let input_blocks = layout("input_blocks", input_blocks)?;
        let output_blocks = layout("output_blocks", output_blocks)?;
        let compression = Compression::parse(compression, residual)?;
        Arguments { task, input, output, op, input_blocks, output_blocks, compression }.bind()
    }

    /// Makes a call and waits for it.
    fn run(&self, py: Python<'_>, call: Py<Call>) -> PyResult<Received> {
        let described = call.get();
        if described.touches(true) || !described.copies.is_empty() {
            return self.run_all(py, vec![call], None);
        }
        // SAFETY: `call` keeps the arrays.
        unsafe { self.run_work(py, &described.work) }.map(|status| received(&call, &status))
    }

    /// Makes calls together and waits for them all. A `timeout` in seconds replaces the communicator's.
    #[pyo3(signature = (calls, timeout=None))]
    fn run_all(&self, py: Python<'_>, calls: Vec<Py<Call>>, timeout: Option<f64>) -> PyResult<Received> {
        let timeout = timeout.map(waiting::duration).transpose()?;
        Ok(last_received(&calls, &self.run_batch(py, &calls, Batch::Joint, timeout)?))
    }

    /// Makes calls that are each complete in themselves, waits for them all, and says what each received.
    fn run_group(&self, py: Python<'_>, calls: Vec<Py<Call>>) -> PyResult<Vec<Received>> {
        if let Some((first, second)) = crate::call::find_race(calls.iter().map(Py::get)) {
            return Err(invalid(format!(
                "group: calls {first} and {second} share memory that one of them writes, but a message runs at the \
                 same time as the group's other calls"
            )));
        }
        let statuses = self.run_batch(py, &calls, Batch::Separate, None)?;
        Ok(calls.iter().zip(&statuses).map(|(call, status)| received(call, status)).collect())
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
        let task = tutti_core::task(collective, natural("root", root)?, self.rank, self.size).map_err(exception)?;
        // SAFETY: that function runs only work whose buffers outlive the call.
        objects::collective(py, task, data, lengths, |work| unsafe { self.run_work(py, &work) })
    }

    /// An alltoallv of `rows` rows, which first exchanges the `counts`. `allocate` makes an output of that many
    /// elements. It must not run Python code, so that no signal handler comes between the two calls.
    fn alltoall_counted<'py>(
        &self,
        input: &Bound<'py, PyAny>,
        rows: usize,
        counts: Vec<usize>,
        allocate: &Bound<'py, PyAny>,
    ) -> PyResult<(Bound<'py, PyAny>, Vec<usize>)> {
        // SAFETY: that function runs only work whose buffers outlive the call.
        let run = |work| unsafe { self.run_work(input.py(), &work) };
        counted::alltoall(&self.inner()?, (input, rows), &counts, allocate, |call| self.run(input.py(), call), run)
    }

    /// Receives a length, and then that many bytes.
    fn receive_bytes<'py>(
        &self,
        py: Python<'py>,
        source: Option<i64>,
        tag: Option<i64>,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let source = source.map(|source| natural("source", source)).transpose()?;
        let tag = tag.map(|tag| natural("tag", tag)).transpose()?;
        // SAFETY: that function runs only work whose buffers outlive the call.
        objects::receive(py, source, tag, |work| unsafe { self.run_work(py, &work) })
    }
}

impl Communicator {
    fn new(inner: tutti_core::Communicator) -> Self {
        // SAFETY: a call holds its arrays, and is leaked if the interpreter ends before it.
        unsafe { inner.close_at_exit() };
        let rank = inner.rank();
        let size = inner.size();
        Self { rank, size, inner: Mutex::new(Some(inner)), flights: Mutex::default(), calls: AtomicU64::new(0) }
    }

    fn inner(&self) -> PyResult<tutti_core::Communicator> {
        let inner = locked(&self.inner).clone();
        inner.ok_or_else(|| exception(Error::closed()))
    }

    /// Makes a send or a receive of a plain array in host memory, if it can be completed within microseconds. Otherwise
    /// it does nothing.
    pub fn try_message(&self, py: Python<'_>, call: &Call) -> PyResult<Option<Status>> {
        let inner = self.inner()?;
        // SAFETY: `call` keeps the array. An error comes again when the work is started, and its request reports it.
        let status = py.detach(|| unsafe { inner.try_message(&{ call }.work) }).ok().flatten();
        self.calls.fetch_add(status.is_some().into(), Ordering::Relaxed);
        Ok(status)
    }

    /// Starts a collective of plain arrays in host memory. Returns nothing if it has ended within microseconds.
    pub fn start_eagerly(&self, py: Python<'_>, call: Call) -> PyResult<Option<Arc<Flight>>> {
        let inner = self.inner()?;
        let call = Py::new(py, call)?;
        let described = call.get();
        let start = || match &{ described }.work {
            // SAFETY: the flight stays in `flights` until it has ended, or the communicator has been aborted.
            Work::Collective(collective) => unsafe { inner.start_eagerly(collective) },
            _ => unreachable!("only collectives come here"),
        };
        let request = py.detach(start).map_err(exception)?;
        self.calls.fetch_add(1, Ordering::Relaxed);
        request.map(|request| self.keep(py, &inner, Flight { requests: request.into(), calls: vec![call] })).transpose()
    }

    /// Whether the communicator is open, and would not refuse the arguments of `work`.
    pub fn accepts(&self, work: &Work) -> bool {
        self.inner().is_ok_and(|inner| inner.check(work).is_ok())
    }

    /// The communicator, if it is open and has a GPU.
    fn with_gpu(&self) -> Option<tutti_core::Communicator> {
        self.inner().ok().filter(tutti_core::Communicator::has_gpu)
    }

    /// Starts calls in the background.
    pub fn start(&self, py: Python<'_>, calls: Vec<Py<Call>>, timeout: Option<Duration>) -> PyResult<Arc<Flight>> {
        let inner = self.inner()?;
        // SAFETY: the flight stays in `flights` until it has ended, or the communicator has been aborted.
        let requests = unsafe { self.launch(py, &inner, &calls, Drive::Background, Batch::Joint, timeout) }?;
        self.keep(py, &inner, Flight { requests, calls })
    }

    fn keep(&self, py: Python<'_>, inner: &tutti_core::Communicator, flight: Flight) -> PyResult<Arc<Flight>> {
        let flight = Arc::new(flight);
        if flight.has_ended() {
            self.sweep();
            return Ok(flight);
        }
        locked(&self.flights).kept.push_back(flight.clone());
        self.sweep();
        if let Err(closed) = self.inner() {
            // Another thread closed the communicator meanwhile, and did not see this flight.
            py.detach(|| inner.cancel());
            return Err(closed);
        }
        Ok(flight)
    }

    /// Lets go of the arrays of work that has ended.
    pub fn sweep(&self) {
        let ended = locked(&self.flights).sweep();
        drop(ended);
    }

    fn start_up(
        py: Python<'_>,
        join: impl FnOnce() -> tutti_core::Result<tutti_core::Communicator> + Send + 'static,
    ) -> PyResult<Self> {
        stacks::provide(py);
        let joined = waiting::aside(py, Until::Exception, join)?.expect("only an exception ends this wait early");
        joined.map(Self::new).map_err(exception)
    }

    /// Runs a step that other ranks take part in.
    fn together<T: Send + 'static>(
        &self,
        py: Python<'_>,
        step: impl FnOnce(&tutti_core::Communicator) -> tutti_core::Result<T> + Send + 'static,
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
        let begun = py.detach(|| unsafe {
            match *{ work } {
                Shared(Work::Collective(call)) => Ok(inner.begin(call)?.map_or(Break(Status::default()), Continue)),
                Shared(message) => match inner.try_message(message)? {
                    Some(status) => Ok(Break(status)),
                    None => inner.start(message.clone(), Drive::Caller).map(Continue),
                },
            }
        });
        match begun.map_err(exception)? {
            Continue(request) => Ok(wait(py, &inner, &request.into())?[0]),
            Break(status) => Ok(status),
        }
    }

    fn run_batch(
        &self,
        py: Python<'_>,
        calls: &[Py<Call>],
        batch: Batch,
        timeout: Option<Duration>,
    ) -> PyResult<Vec<Status>> {
        let inner = self.inner()?;
        // SAFETY: `calls` outlives the wait, which ends with an outcome or an abort.
        let requests = unsafe { self.launch(py, &inner, calls, Drive::Caller, batch, timeout) }?;
        wait(py, &inner, &requests)
    }

    fn take_remains(&self) -> Option<Remains> {
        let inner = locked(&self.inner).take()?;
        Some(Remains { inner, flights: std::mem::take(&mut locked(&self.flights)) })
    }

    /// Starts all of `calls`, or none if one is refused.
    ///
    /// # Safety
    /// `calls` must live until the requests have ended or the communicator has been aborted.
    unsafe fn launch(
        &self,
        py: Python<'_>,
        inner: &tutti_core::Communicator,
        calls: &[Py<Call>],
        drive: Drive,
        batch: Batch,
        timeout: Option<Duration>,
    ) -> PyResult<Requests> {
        if calls.iter().any(|call| call.get().touches(true)) {
            return Err(invalid("an array is on a GPU, so the call needs a stream: use attach().on(stream)"));
        }
        let grouped = |at: usize| Grouped {
            comm: inner,
            work: calls[at].get().work.clone(),
            options: Options { timeout, staging: batch.staging(calls, at) },
        };
        // SAFETY: passed on from the caller.
        let start = || unsafe { Requests::start((0..calls.len()).map(grouped).collect(), drive) };
        let requests = py.detach(start).map_err(exception)?;
        self.calls.fetch_add(calls.len() as u64, Ordering::Relaxed);
        Ok(requests)
    }
}

fn no_such_collective() -> PyErr {
    invalid("there is no such collective")
}

/// Waits for a blocking call. If Ctrl-C ends the wait, the call is half made and its arrays must be given back, so the
/// communicator is aborted.
fn wait(py: Python<'_>, inner: &tutti_core::Communicator, requests: &Requests) -> PyResult<Vec<Status>> {
    let outcome = match requests.outcome() {
        None => waiting::repeat(py, Until::SecondCtrlC, |slice| requests.wait_for(slice)),
        ended => Ok(ended),
    };
    outcome.inspect_err(|_| py.detach(|| inner.cancel()))?.ok_or_else(|| give_up(py, inner))?.map_err(exception)
}

fn give_up(py: Python<'_>, inner: &tutti_core::Communicator) -> PyErr {
    py.detach(|| inner.cancel());
    exception(Error::blaming(inner.rank(), ErrorKind::Aborted, "a second Ctrl-C has aborted the communicator"))
}

/// All that a communicator holds.
struct Remains {
    inner: tutti_core::Communicator,
    flights: Flights,
}

impl Remains {
    /// The work must have ended. Returns its arrays, to be dropped when the interpreter is attached.
    fn leave(self) -> Flights {
        self.inner.leave();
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
        let _ = tutti_core::spawn("tutti-closing", move || {
            while !remains.inner.close_within(Duration::MAX) {}
            ManuallyDrop::into_inner(remains).leave();
        });
    }
}
