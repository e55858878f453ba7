//! The buffer protocol. PyO3's own wrapper refuses arrays without axes and those of `ctypes`.

use std::ffi::CStr;

use pyo3::ffi;
use pyo3::prelude::*;

use super::{Array, Keeper, STRIDED, Span, digest};
use crate::element::Element;

/// An exported buffer. It is boxed because exporters may point into it.
pub struct Export(Box<ffi::Py_buffer>);

// SAFETY: after it is made, it is only used to be released, with the interpreter attached.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: it was filled by a successful export, and is released once.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

/// The outer error is the object's refusal to export a buffer; the inner one says why its buffer will not do.
pub fn borrow(object: &Bound<'_, PyAny>) -> PyResult<Result<Array, String>> {
    let mut view = Box::new(ffi::Py_buffer::new());
    // SAFETY: both pointers are valid, and the interpreter is attached.
    if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) } < 0 {
        return Err(PyErr::fetch(object.py()));
    }
    let export = Export(view);
    Ok(describe(&export).map(|span| Array { span, _keeper: Keeper::Buffer(export) }))
}

fn describe(Export(view): &Export) -> Result<Span, String> {
    // SAFETY: in an exported buffer, `format` is null or a C string, and `shape` is null or has `ndim` entries.
    let (is_contiguous, format, shape) = unsafe {
        (
            ffi::PyBuffer_IsContiguous(&**view, b'C' as _) == 1,
            if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) },
            if view.shape.is_null() { &[] } else { std::slice::from_raw_parts(view.shape, view.ndim as usize) },
        )
    };
    if !is_contiguous {
        return Err(STRIDED.into());
    }
    let element = Element::of_format(format.to_bytes(), view.itemsize as usize)
        .ok_or("holds Python objects, which travel only through `pickled`")?;
    Ok(Span {
        address: view.buf.expose_provenance(),
        count: view.len.checked_div(view.itemsize).unwrap_or(0) as usize,
        element,
        shape: digest(shape.iter().map(|&length| length as u64)),
        is_writable: view.readonly == 0,
        is_on_device: false,
    })
}
