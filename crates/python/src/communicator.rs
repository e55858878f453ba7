//! A rank's communicator, which makes calls and keeps their arrays until the runtime is done with them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use tutti_device::{Gpu, cuda_error};
use tutti_driver::Device;
use tutti_plan::{Collective, Task};
use tutti_runtime::{self as runtime, Drive, Error, ErrorKind, UniqueId, Work};

use crate::call::{Arguments, Call, Layout};
use crate::error::{exception, invalid, natural};
use crate::request::{Flight, Flights, Received, Request, locked, received};
use crate::settings::{self, Overrides};
use crate::{gpu, waiting};

/// A new unique id, for which this process listens.
#[pyfunction]
pub fn generate_id(overrides: Overrides) -> PyResult<[u8; 128]> {
    UniqueId::generate(&settings::load(&overrides)?).map(UniqueId::to_bytes).map_err(exception)
}

#[pyclass(frozen, weakref, module = "tutti_ccl._native")]
pub struct Communicator {
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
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
        waiting::aside(py, move || runtime::Communicator::from_env(&settings)).map(Self::new)
    }

    #[staticmethod]
    fn join(py: Python<'_>, id: &[u8], rank: i64, size: i64, overrides: Overrides) -> PyResult<Self> {
        let id = id.try_into().map_err(|_| invalid(format!("id has {} bytes, but a unique id has 128", id.len())))?;
        let (id, settings) = (UniqueId::from_bytes(id).map_err(exception)?, settings::load(&overrides)?);
        let (rank, size) = (natural("rank", rank)?, natural("size", size)?);
        waiting::aside(py, move || runtime::Communicator::join(&id, rank, size, &settings)).map(Self::new)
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
        let (inner, timeout) = (self.inner()?, waiting::duration(seconds)?);
        py.detach(|| inner.set_timeout(timeout)).map_err(exception)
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
        let (inner, gpu) = (self.inner()?, self.gpu().ok_or_else(|| invalid("the communicator has no GPU"))?);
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

    /// Leaves, which is an abort if work is unfinished. Streams with failed calls stay held.
    fn close(&self, py: Python<'_>) {
        let Some(inner) = locked(&self.inner).take() else { return };
        let flights = std::mem::take(&mut locked(&self.flights).kept);
        if !flights.iter().all(|flight| flight.has_ended()) {
            py.detach(|| inner.cancel());
        }
        drop(flights);
        let gpu = locked(&self.gpu).take();
        py.detach(|| drop((gpu, inner)));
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
        let collective = *Collective::ALL.get(collective).ok_or_else(|| invalid("there is no such collective"))?;
        let (rank, ranks) = (self.rank as u32, self.size as u32);
        let root = (u32::try_from(root).ok().filter(|&root| root < ranks))
            .ok_or_else(|| invalid(format!("{collective}: root is {root}, but there are {ranks} ranks")))?;
        let layout = |blocks: Option<_>| blocks.map(|blocks| Layout::parse(blocks, self.size)).transpose();
        let (input_blocks, output_blocks) = (layout(input_blocks)?, layout(output_blocks)?);
        Arguments { task: Task { collective, ranks, rank, root }, input, output, op, input_blocks, output_blocks }
            .bind()
    }

    /// Makes a call and waits for it.
    fn run(&self, py: Python<'_>, call: Py<Call>) -> PyResult<Received> {
        let described = call.get();
        if !matches!(described.work, Work::Collective(_)) || described.touches(true) {
            return self.run_all(py, vec![call]);
        }
        let inner = self.inner()?;
        self.calls.fetch_add(1, Ordering::Relaxed);
        let unfinished = py.detach(|| match &described.work {
            // SAFETY: `call` keeps the arrays, and outlives the wait, which ends with an outcome or an abort.
            Work::Collective(call) => unsafe { inner.begin(call, false) },
            _ => Ok(None),
        });
        unfinished.map_err(exception)?.map_or(Ok(None), |request| finish(py, &inner, &[request]).map(|_| None))
    }

    /// Makes calls together and waits for them all.
    fn run_all(&self, py: Python<'_>, calls: Vec<Py<Call>>) -> PyResult<Received> {
        let inner = self.inner()?;
        // SAFETY: `calls` outlives the wait, which ends with an outcome or an abort.
        let requests = unsafe { self.launch(py, &inner, &calls, Drive::Caller) }?;
        Ok(received(&calls, finish(py, &inner, &requests)?))
    }

    /// Starts calls in the background.
    fn start(this: Bound<'_, Self>, calls: Vec<Py<Call>>) -> PyResult<Request> {
        let (py, own) = (this.py(), this.get());
        let inner = own.inner()?;
        // SAFETY: the flight stays in `flights` until it has ended, or the communicator has been aborted.
        let requests = unsafe { own.launch(py, &inner, &calls, Drive::Background) }?;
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
        let (rank, size) = (inner.rank(), inner.size());
        let (gpu, flights, calls) = Default::default();
        Self { rank, size, inner: Mutex::new(Some(inner)), gpu, flights, calls }
    }

    fn inner(&self) -> PyResult<runtime::Communicator> {
        let inner = locked(&self.inner).clone();
        inner.ok_or_else(|| exception(Error::new(ErrorKind::Usage, "the communicator has been closed")))
    }

    fn gpu(&self) -> Option<Arc<Gpu>> {
        locked(&self.gpu).clone()
    }

    /// Lets go of the arrays of work that has ended.
    pub fn sweep(&self) {
        let ended = locked(&self.flights).sweep();
        drop(ended);
    }

    /// Runs a step that other ranks take part in. A signal that ends the wait aborts the communicator.
    fn together<T: Send + 'static>(
        &self,
        py: Python<'_>,
        step: impl FnOnce(&runtime::Communicator) -> runtime::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let inner = self.inner()?;
        waiting::aside(py, move || Ok(step(&inner))).inspect_err(|_| self.cancel(py))?.map_err(exception)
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
        let start = |call: &Py<Call>| unsafe { inner.start(call.get().work.clone(), drive) };
        py.detach(|| calls.iter().map(start).collect::<runtime::Result<_>>()).map_err(exception)
    }
}

/// Waits for a blocking call. If a signal ends the wait, the call is half made and its arrays must be given back, so
/// the communicator is aborted.
fn finish(py: Python<'_>, inner: &runtime::Communicator, requests: &[runtime::Request]) -> PyResult<runtime::Status> {
    loop {
        if let Some(outcome) = waiting::wait(py, requests, None).inspect_err(|_| py.detach(|| inner.cancel()))? {
            return outcome.map_err(exception);
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
        // Without an interpreter the arrays are gone or going, so nothing may touch them again.
        locked(&self.inner).iter().for_each(runtime::Communicator::cancel);
    }
}
