//! Borrows the memory of Python objects without copying it.

mod buffer;
mod dlpack;

use pyo3::prelude::*;

use crate::element::Element;
use crate::error::invalid;

/// Contiguous elements, and what is known about them.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: usize,
    pub count: usize,
    pub element: Element,
    /// A digest of the shape, if there are two axes or more.
    pub shape: Option<u64>,
    pub is_writable: bool,
    pub is_on_device: bool,
}

/// A span that stays valid for as long as this does.
pub struct Array {
    pub span: Span,
    _keeper: Keeper,
}

#[expect(dead_code, reason = "held only to be dropped")]
enum Keeper {
    Memory(Py<Memory>),
    Buffer(buffer::Export),
    Dlpack(dlpark::AllocationDeleter),
}

/// Memory that the package has examined itself, and that `owner` keeps valid.
#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct Memory {
    span: Span,
    _owner: Py<PyAny>,
}

#[pymethods]
impl Memory {
    #[new]
    #[pyo3(signature = (owner, address, count, element, is_on_device, is_writable=true))]
    fn new(
        owner: Py<PyAny>,
        address: usize,
        count: usize,
        element: Element,
        is_on_device: bool,
        is_writable: bool,
    ) -> Self {
        Self { span: Span { address, count, element, shape: None, is_writable, is_on_device }, _owner: owner }
    }
}

const STRIDED: &str = "is not contiguous in C order; numpy.ascontiguousarray makes a copy that is";

impl Array {
    /// Borrows the argument called `name`.
    pub fn borrow(name: &str, object: &Bound<'_, PyAny>, is_written: bool) -> PyResult<Self> {
        let array = if let Ok(memory) = object.cast_exact::<Memory>() {
            Ok(Self { span: memory.get().span, _keeper: Keeper::Memory(memory.clone().unbind()) })
        } else {
            buffer::borrow(object).unwrap_or_else(|refusal| dlpack::borrow(object, refusal))
        };
        match array {
            Ok(array) if is_written && !array.span.is_writable => Err(invalid(format!("{name} is read-only"))),
            other => other.map_err(|cause| invalid(format!("{name} {cause}"))),
        }
    }
}

fn digest(shape: impl ExactSizeIterator<Item = u64>) -> Option<u64> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    (shape.len() > 1).then(|| shape.fold(1, |digest: u64, length| (digest.wrapping_mul(ODD) ^ length).rotate_left(29)))
}
