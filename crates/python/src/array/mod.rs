//! Borrows the memory of Python objects. Only those that are not contiguous get a copy.

mod buffer;
mod dlpack;
mod staged;

use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use staged::Part;
pub use staged::Staged;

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
    /// Present if the span is a copy.
    pub staged: Option<Arc<Staged>>,
    _keeper: Keeper,
}

#[expect(dead_code, reason = "held only to be dropped")]
enum Keeper {
    Owner(Py<PyAny>),
    /// Another array of the same call keeps the memory.
    Alias,
    Buffer(buffer::Export),
    Dlpack(dlpark::AllocationDeleter),
}

/// Memory that the package has examined itself, and that `owner` keeps valid.
#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct Memory {
    span: Span,
    staged: Option<Arc<Staged>>,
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
        Self {
            span: Span { address, count, element, shape: None, is_writable, is_on_device },
            staged: None,
            _owner: owner,
        }
    }

    /// The concatenation of tensors in host memory. Each has its address, its shape, its strides in elements, and
    /// whether its conjugation and its negation are pending.
    #[staticmethod]
    fn staged(owner: Py<PyAny>, tensors: Vec<StridedTensor>, element: Element) -> PyResult<Self> {
        let part = |(address, shape, strides, is_conjugated, is_negated): StridedTensor| {
            let axes = shape.into_iter().zip(strides.iter().map(|stride| stride * element.size as isize)).collect();
            Part { address, axes, is_conjugated, is_negated }
        };
        let staged = Staged::new(tensors.into_iter().map(part).collect(), element);
        let staged = staged.map_err(|cause| invalid(format!("a tensor {cause}")))?;
        let address = staged.address;
        let count = staged.count;
        Ok(Self { staged: Some(Arc::new(staged)), ..Self::new(owner, address, count, element, false, true) })
    }
}

type StridedTensor = (usize, Vec<usize>, Vec<isize>, bool, bool);

impl Array {
    /// Borrows the argument called `name`.
    pub fn borrow(name: &str, object: &Bound<'_, PyAny>, is_written: bool) -> PyResult<Self> {
        let array = if let Ok(memory) = object.cast_exact::<Memory>() {
            Ok(Self {
                span: memory.get().span,
                staged: memory.get().staged.clone(),
                _keeper: Keeper::Owner(memory.clone().into_any().unbind()),
            })
        } else {
            let as_bytes = |refusal| buffer::borrow_as_bytes(object).ok_or(refusal);
            buffer::borrow(object, None).or_else(as_bytes).unwrap_or_else(|refusal| dlpack::borrow(object, refusal))
        };
        match array {
            Ok(array) if is_written && !array.span.is_writable => Err(invalid(format!("{name} is read-only"))),
            other => other.map_err(|cause| invalid(format!("{name} {cause}"))),
        }
    }

    /// Contiguous elements in host memory, which `owner` keeps valid.
    pub fn owned_by(owner: Py<PyAny>, address: usize, count: usize, element: Element) -> Self {
        let span = Span { address, count, element, shape: None, is_writable: true, is_on_device: false };
        Self { span, staged: None, _keeper: Keeper::Owner(owner) }
    }

    /// The same array, as the other side of a call in place. That call must keep both.
    pub fn alias(&self) -> Self {
        Self { span: self.span, staged: self.staged.clone(), _keeper: Keeper::Alias }
    }

    /// The array that `span` describes. It is contiguous, unless the lengths and strides of its `axes` are given.
    fn new(mut span: Span, axes: Option<Vec<(usize, isize)>>, keeper: Keeper) -> Result<Self, String> {
        let part = |axes| Part { address: span.address, axes, is_conjugated: false, is_negated: false };
        let staged = axes.map(|axes| Staged::new(vec![part(axes)], span.element).map(Arc::new)).transpose()?;
        span.address = staged.as_ref().map_or(span.address, |staged| staged.address);
        Ok(Self { span, staged, _keeper: keeper })
    }

    /// Bytes that surely belong to the program's array. For a strided array they are those of its first and last element.
    pub fn occupied_bytes(&self) -> Vec<Range<usize>> {
        let Span { address, count, element, .. } = self.span;
        match &self.staged {
            Some(staged) => staged.outer_elements().map(|start| start..start + element.size).collect(),
            None => std::iter::once(address..address + count * element.size).collect(),
        }
    }

    /// Makes it use the copy of `other`, which borrows the same object.
    pub fn share_copy(&mut self, other: &Self) {
        self.span.address = other.span.address;
        self.staged = other.staged.clone();
    }

    /// Its copy, if it has one, for a call that writes the argument called `name`.
    pub fn written_copy(&self, name: &str) -> PyResult<Option<Arc<Staged>>> {
        if self.staged.as_ref().is_some_and(|staged| staged.has_shared_elements()) {
            return Err(invalid(format!("{name} is an expanded array, whose elements share memory")));
        }
        Ok(self.staged.clone())
    }
}

fn digest(shape: impl ExactSizeIterator<Item = u64>) -> Option<u64> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    (shape.len() > 1).then(|| shape.fold(1, |digest: u64, length| (digest.wrapping_mul(ODD) ^ length).rotate_left(29)))
}
