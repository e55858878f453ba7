//! Makes calls of PyTorch's tensors in the common case: contiguous, in host memory, and not overlapping.
//!
//! It reads tensors through their Python methods, so the module does not link libtorch. For any other tensor it makes no
//! call, and the backend stages that tensor or says what is wrong with it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList, PyTuple, PyType};
use tutti_core::Collective;

use crate::array::Array;
use crate::call::{Arguments, Call, Compression};
use crate::communicator::Communicator;
use crate::element::{self, Element};
use crate::error::{exception, natural};
use crate::flights::received;
use crate::request::Request;

/// What the backend tells this module about PyTorch.
#[derive(FromPyObject)]
struct Torch {
    /// The tensor types whose methods are known not to be overridden.
    types: Vec<Py<PyType>>,
    /// Each `dtype` that has been seen, and its [`Element`].
    elements: Py<PyDict>,
    /// The `ReduceOp` for a sum, and the function that translates the others.
    sum: Py<PyAny>,
    reduction: Py<PyAny>,
    /// A timeout above this one replaces the group's.
    no_timeout: Py<PyAny>,
    /// The module that knows whether the profiler is on, and the set of callbacks that collectives must wait for.
    profiler: Py<PyAny>,
    overtaking: Py<PyAny>,
    /// What a synchronous call returns.
    ended: Py<PyAny>,
}

/// Decides whether work in the background first gets some microseconds to end on the calling thread. If it does end,
/// that saves more than it costs. So each failure doubles the number of calls until the next try.
#[derive(Default)]
struct Eagerness {
    failures: AtomicU32,
    skipped: AtomicU32,
}

impl Eagerness {
    const MOST_FAILURES: u32 = 8;

    fn is_due(&self) -> bool {
        self.skipped.fetch_add(1, Relaxed) + 1 >= (1 << self.failures.load(Relaxed)) / 2
    }

    fn note(&self, has_ended: bool) {
        self.skipped.store(0, Relaxed);
        self.failures
            .store(if has_ended { 0 } else { Self::MOST_FAILURES.min(self.failures.load(Relaxed) + 1) }, Relaxed);
    }
}

/// Each method returns false if it has made no call, and otherwise PyTorch's work.
#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct TensorCalls {
    owner: Py<Communicator>,
    torch: Torch,
    collectives: Kind,
    messages: Kind,
}

struct Kind {
    /// The backend's `WorkContext`, which makes work of a request and rewords errors.
    context: Py<PyAny>,
    eagerness: Eagerness,
}

type Made<'py> = PyResult<Bound<'py, PyAny>>;

fn not_made(py: Python<'_>) -> Made<'_> {
    Ok(PyBool::new(py, false).to_owned().into_any())
}

/// A tensor, or the only one of a list.
fn only<'py>(tensors: &Bound<'py, PyAny>) -> Bound<'py, PyAny> {
    let list = tensors.cast_exact::<PyList>().ok().filter(|list| list.len() == 1);
    list.and_then(|list| list.get_item(0).ok()).unwrap_or_else(|| tensors.clone())
}

impl Kind {
    fn work<'py>(&self, outputs: &[&Bound<'py, PyAny>], request: Request, py: Python<'py>) -> Made<'py> {
        self.context.bind(py).call_method1(intern!(py, "work"), (PyTuple::new(py, outputs)?, request))
    }

    #[cold]
    fn reworded(&self, py: Python<'_>, error: PyErr) -> PyErr {
        self.context.bind(py).call_method1("reworded", (error,)).map_or_else(|failure| failure, PyErr::from_value)
    }
}

impl TensorCalls {
    /// A tensor without plain storage, such as a sparse one, raises in some of these methods.
    fn array<'py>(&self, tensor: &Bound<'py, PyAny>) -> Option<Array> {
        let py = tensor.py();
        let holds = |method| tensor.call_method0(method).ok()?.is_truthy().ok();
        let number = |object: &Bound<'py, PyAny>, method| object.call_method0(method).ok()?.extract::<usize>().ok();
        self.torch.types.iter().find(|known| known.as_ptr() == tensor.get_type_ptr().cast())?;
        let dtype = tensor.getattr(intern!(py, "dtype")).ok()?;
        let element = *self.torch.elements.bind(py).get_item(dtype).ok()??.cast_exact::<Element>().ok()?.get();
        let is_plain = tensor.getattr(intern!(py, "is_cpu")).ok()?.is_truthy().ok()?
            && holds(intern!(py, "is_contiguous"))?
            && !(element.kind == element::Kind::Complex && holds(intern!(py, "is_conj"))?)
            && !holds(intern!(py, "is_neg"))?;
        let count = number(tensor, intern!(py, "numel")).filter(|_| is_plain)?;
        let address = number(tensor, intern!(py, "data_ptr")).filter(|&address| address != 0)?;
        // The storage is the owner, since a program may point the tensor elsewhere. It may also have been resized.
        let storage = tensor.call_method0(intern!(py, "untyped_storage")).ok()?;
        let end = (number(tensor, intern!(py, "storage_offset"))? + count) * element.size;
        (end <= number(&storage, intern!(py, "nbytes"))?)
            .then(|| Array::owned_by(storage.unbind(), address, count, element))
    }

    /// The backend then takes its general path, which records the call.
    fn is_profiled(&self, py: Python<'_>) -> PyResult<bool> {
        self.torch.profiler.getattr(py, intern!(py, "_is_profiler_enabled"))?.is_truthy(py)
    }

    /// PyTorch's tags have a sign, and the backend refuses any other.
    fn message(&self, tensor: &Bound<'_, PyAny>, tag: i64) -> PyResult<Option<Array>> {
        let is_usual = (0..1 << 31).contains(&tag) && !self.is_profiled(tensor.py())?;
        Ok(is_usual.then(|| self.array(tensor)).flatten())
    }

    fn start(&self, py: Python<'_>, call: Py<Call>) -> PyResult<Request> {
        Request::new(py, self.owner.clone_ref(py), vec![call], None)
    }

    fn start_collective(&self, py: Python<'_>, call: Call) -> PyResult<Request> {
        if !self.collectives.eagerness.is_due() {
            return self.start(py, Py::new(py, call)?);
        }
        let flight = self.owner.get().start_eagerly(py, call)?;
        self.collectives.eagerness.note(flight.is_none());
        let owner = self.owner.clone_ref(py);
        Ok(match flight {
            Some(flight) => Request::of_flight(owner, flight),
            None => Request::ended(owner, None),
        })
    }
}

#[pymethods]
impl TensorCalls {
    #[new]
    fn new(owner: Py<Communicator>, torch: Torch, collectives: Py<PyAny>, messages: Py<PyAny>) -> Self {
        let [collectives, messages] =
            [collectives, messages].map(|context| Kind { context, eagerness: Eagerness::default() });
        Self { owner, torch, collectives, messages }
    }

    /// A collective with one tensor on each side, bare or in a list, and PyTorch's `options` for it. In place, both are the same object.
    fn collective<'py>(
        &self,
        collective: usize,
        input: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        options: &Bound<'py, PyAny>,
    ) -> Made<'py> {
        let py = input.py();
        let owner = self.owner.get();
        if self.is_profiled(py)? || self.torch.overtaking.is_truthy(py)? {
            return not_made(py);
        }
        let is_in_place = output.is(input);
        let (input, output) = (&only(input), &only(output));
        let (Some(source), Some(&collective)) = (self.array(input), Collective::ALL.get(collective)) else {
            return not_made(py);
        };
        let Some(target) = (if is_in_place { Some(source.alias()) } else { self.array(output) }) else {
            return not_made(py);
        };
        if options.getattr(intern!(py, "timeout"))?.gt(&self.torch.no_timeout)? {
            return not_made(py);
        }
        let mut op = intern!(py, "sum").clone().into_any();
        if collective.reduces() {
            let asked = options.getattr(intern!(py, "reduceOp"))?;
            if !asked.eq(&self.torch.sum)? {
                op = self.torch.reduction.bind(py).call1((asked,))?;
            }
        }
        let root = if collective.has_root() { options.getattr(intern!(py, "rootRank"))?.extract()? } else { 0 };
        let task = tutti_core::task(collective, natural("root", root)?, owner.rank, owner.size).map_err(exception)?;
        let arguments = Arguments {
            task,
            input,
            output,
            op: &op,
            input_blocks: None,
            output_blocks: None,
            compression: Compression::default(),
        };
        let call = arguments.bind_arrays([Some(source), Some(target)])?;
        if collective.has_blocks() && !call.is_apart() && !owner.accepts(&call.work) {
            return not_made(py);
        }
        if options.getattr(intern!(py, "asyncOp"))?.is_truthy()? {
            return self.collectives.work(&[output], self.start_collective(py, call)?, py);
        }
        // SAFETY: `call` keeps the arrays.
        unsafe { owner.run_work(py, &call.work) }.map_err(|error| self.collectives.reworded(py, error))?;
        Ok(self.torch.ended.bind(py).clone())
    }

    /// It returns true if the send is complete.
    fn send<'py>(&self, tensors: &Bound<'py, PyAny>, to: i64, tag: i64) -> Made<'py> {
        let py = tensors.py();
        let Some(array) = self.message(&only(tensors), tag)? else { return not_made(py) };
        let call = Call::of_send(array, to, tag)?;
        match self.owner.get().try_message(py, &call)? {
            Some(_) => Ok(PyBool::new(py, true).to_owned().into_any()),
            None => self.messages.work(&[], self.start(py, Py::new(py, call)?)?, py),
        }
    }

    fn receive<'py>(&self, tensors: &Bound<'py, PyAny>, source: Option<i64>, tag: i64) -> Made<'py> {
        let py = tensors.py();
        let tensor = only(tensors);
        let Some(array) = self.message(&tensor, tag)? else { return not_made(py) };
        let call = Py::new(py, Call::of_receive(array, source, Some(tag), false)?)?;
        let mut status = None;
        if self.messages.eagerness.is_due() {
            status = self.owner.get().try_message(py, call.get())?;
            self.messages.eagerness.note(status.is_some());
        }
        let request = match status {
            Some(status) => Request::ended(self.owner.clone_ref(py), received(&call, &status)),
            None => self.start(py, call)?,
        };
        self.messages.work(&[&tensor], request, py)
    }
}
