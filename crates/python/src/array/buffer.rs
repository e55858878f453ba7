//! The buffer protocol. PyO3's own wrapper refuses arrays without axes and those of `ctypes`.

use std::ffi::CStr;

use pyo3::prelude::*;
use pyo3::{ffi, intern};

use super::{Array, Keeper, Span, digest};
use crate::element::{Element, Kind};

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

/// The outer error is the object's refusal to export a buffer; the inner one says why its buffer will not do. If an
/// `element` is given, it outranks the buffer's format.
pub fn borrow(object: &Bound<'_, PyAny>, element: Option<Element>) -> PyResult<Result<Array, String>> {
    let mut view = Box::new(ffi::Py_buffer::new());
    // SAFETY: both pointers are valid, and the interpreter is attached.
    if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) } < 0 {
        return Err(PyErr::fetch(object.py()));
    }
    let export = Export(view);
    Ok(describe(export, element))
}

/// For a NumPy array of a type that the buffer protocol cannot name, such as a date, or the bfloat16 of `ml_dtypes`.
pub fn borrow_as_bytes(object: &Bound<'_, PyAny>) -> Option<Result<Array, String>> {
    let py = object.py();
    let dtype = object.getattr(intern!(py, "dtype")).ok()?;
    if dtype.getattr(intern!(py, "hasobject")).ok()?.is_truthy().ok()? {
        return Some(Err(HOLDS_OBJECTS.into()));
    }
    let size: usize = dtype.getattr(intern!(py, "itemsize")).ok()?.extract().ok()?;
    let name = dtype.getattr(intern!(py, "name")).ok()?.to_string();
    let is_native = dtype.getattr(intern!(py, "isnative")).ok()?.is_truthy().ok()?;
    let element = match Element::named(&name, size) {
        number @ Element { kind: Kind::Number, .. } if is_native => number,
        _ => Element::opaque((name, dtype.getattr(intern!(py, "descr")).ok()?.to_string()), size),
    };
    borrow(&object.call_method1(intern!(py, "view"), (format!("V{size}"),)).ok()?, Some(element)).ok()
}

const HOLDS_OBJECTS: &str = "holds Python objects, which travel only through `pickled`";

fn describe(export: Export, element: Option<Element>) -> Result<Array, String> {
    let view = &*export.0;
    // SAFETY: in an exported buffer, `format` is null or a C string. `shape` and `strides` have `ndim` entries, unless
    // they are null.
    let (is_contiguous, format, [shape, strides]) = unsafe {
        (
            ffi::PyBuffer_IsContiguous(view, b'C' as _) == 1,
            if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) },
            [view.shape, view.strides]
                .map(|list| if list.is_null() { &[] } else { std::slice::from_raw_parts(list, view.ndim as usize) }),
        )
    };
    let span = Span {
        address: view.buf.expose_provenance(),
        count: view.len.checked_div(view.itemsize).unwrap_or(0) as usize,
        element: element
            .or_else(|| Element::of_format(format.to_bytes(), view.itemsize as usize))
            .ok_or(HOLDS_OBJECTS)?,
        shape: digest(shape.iter().map(|&length| length as u64)),
        is_writable: view.readonly == 0,
        is_on_device: false,
    };
    let axes = || shape.iter().zip(strides).map(|(&length, &stride)| (length as usize, stride)).collect();
    Array::new(span, (!is_contiguous).then(axes), Keeper::Buffer(export))
}
