//! The library's allocator, as an object that exports a buffer.

use std::ffi::c_int;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::exception;

/// Zeroed bytes that other ranks on this host read directly.
#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct SharedBuffer(tutti_core::SharedBuffer);

#[pymethods]
impl SharedBuffer {
    #[new]
    fn new(size: usize) -> PyResult<Self> {
        tutti_core::SharedBuffer::new(size).map(Self).map_err(exception)
    }

    /// # Safety
    /// Python calls it, with a view to fill.
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let data = this.get().0.as_ptr();
        let size = this.get().0.len();
        // SAFETY: Python passes a view to fill, which then holds a reference to this object and so to the memory.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), data.cast(), size as isize, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
