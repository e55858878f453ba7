//! Makes calls of PyTorch's tensors in the common case: contiguous, in host memory, and not overlapping.
//!
//! It reads tensors through their Python methods, so the module does not link libtorch. For any other tensor it makes no
//! call, and the backend stages that tensor or says what is wrong with it.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyType};
use tutti_core::Collective;

use crate::array::Array;
use crate::call::{Arguments, Call};
use crate::communicator::Communicator;
use crate::element::{Element, Kind};
use crate::error::{exception, natural};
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
}

/// Each method returns false if it has made no call, nothing if the call is complete, and otherwise its request.
#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct TensorCalls {
    owner: Py<Communicator>,
    torch: Torch,
}

type Made<'py> = PyResult<Option<Bound<'py, PyAny>>>;

fn not_made(py: Python<'_>) -> Made<'_> {
    Ok(Some(PyBool::new(py, false).to_owned().into_any()))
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
            && !(element.kind == Kind::Complex && holds(intern!(py, "is_conj"))?)
            && !holds(intern!(py, "is_neg"))?;
        let count = number(tensor, intern!(py, "numel")).filter(|_| is_plain)?;
        let address = number(tensor, intern!(py, "data_ptr")).filter(|&address| address != 0)?;
        // The storage is the owner, since a program may point the tensor elsewhere. It may also have been resized.
        let storage = tensor.call_method0(intern!(py, "untyped_storage")).ok()?;
        let end = (number(tensor, intern!(py, "storage_offset"))? + count) * element.size;
        (end <= number(&storage, intern!(py, "nbytes"))?)
            .then(|| Array::owned_by(storage.unbind(), address, count, element))
    }

    fn start<'py>(&self, py: Python<'py>, call: Call) -> Made<'py> {
        let request = Request::new(py, self.owner.clone_ref(py), vec![Py::new(py, call)?], None)?;
        Ok(Some(Bound::new(py, request)?.into_any()))
    }
}

#[pymethods]
impl TensorCalls {
    #[new]
    fn new(owner: Py<Communicator>, torch: Torch) -> Self {
        Self { owner, torch }
    }

    /// A collective with one tensor on each side, and PyTorch's `options` for it. In place, both are the same object.
    fn collective<'py>(
        &self,
        collective: usize,
        input: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        options: &Bound<'py, PyAny>,
    ) -> Made<'py> {
        let py = input.py();
        let owner = self.owner.get();
        let is_in_place = output.is(input);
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
        let arguments = Arguments { task, input, output, op: &op, input_blocks: None, output_blocks: None };
        let call = arguments.bind_arrays([Some(source), Some(target)])?;
        if collective.has_blocks() && !call.is_apart() && !owner.accepts(&call.work) {
            return not_made(py);
        }
        if options.getattr(intern!(py, "asyncOp"))?.is_truthy()? {
            return self.start(py, call);
        }
        // SAFETY: `call` keeps the arrays.
        unsafe { owner.run_work(py, &call.work) }.map(|_| None)
    }

    fn send<'py>(&self, tensor: &Bound<'py, PyAny>, to: i64, tag: i64) -> Made<'py> {
        let py = tensor.py();
        let Some(array) = self.array(tensor) else { return not_made(py) };
        let call = Call::of_send(array, to, tag)?;
        if self.owner.get().try_send(py, &call)? { Ok(None) } else { self.start(py, call) }
    }

    fn receive<'py>(&self, tensor: &Bound<'py, PyAny>, source: Option<i64>, tag: i64) -> Made<'py> {
        let Some(array) = self.array(tensor) else { return not_made(tensor.py()) };
        self.start(tensor.py(), Call::of_receive(array, source, Some(tag), false)?)
    }
}
