//! DLPack, for arrays that export no buffer.

use dlpark::DlpackFlags;
use dlpark::ffi::DLDeviceType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::{Array, Keeper, Span, digest};
use crate::element::Element;

/// Borrows an array or a capsule. `refusal` is what the object said when it was asked for a buffer.
pub fn borrow(object: &Bound<'_, PyAny>, refusal: PyErr) -> Result<Array, String> {
    let py = object.py();
    if object.is_none() {
        return Err("is None, but this rank needs an array there; for a call in place, give the input again".into());
    }
    let has = |name| object.hasattr(name).unwrap_or(false);
    if !object.is_instance_of::<PyCapsule>() && !has(intern!(py, "__dlpack__")) {
        return Err(match has(intern!(py, "__cuda_array_interface__")) {
            true => "is on a GPU, so the call needs a stream: use attach().on(stream)".into(),
            false => format!("is neither a buffer nor a DLPack array ({refusal})"),
        });
    }
    // PyTorch can leave a conjugation or negation pending, and its fast export hands over the bits from before that.
    let is_pending = |flag| has(flag) && object.call_method0(flag).and_then(|it| it.is_truthy()).unwrap_or(false);
    if is_pending(intern!(py, "is_conj")) || is_pending(intern!(py, "is_neg")) {
        return Err("is a conjugated or negated view; resolve_conj and resolve_neg make a plain tensor".into());
    }
    let failed = |error: &dyn std::fmt::Display| format!("cannot be borrowed through DLPack: {error}");
    let imported = dlpark::python::from_dlpack(object.as_borrowed(), None, None).map_err(|error| failed(&error))?;
    let tensor = imported.validate().map_err(|error| failed(&error))?;
    let is_contiguous = tensor.is_compact().map_err(|error| failed(&error))?;
    let is_on_device = match tensor.device().device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => false,
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => true,
        DLDeviceType(other) => return Err(format!("is on DLPack's device type {other}, which is not CPU or CUDA")),
    };
    if is_on_device && !is_contiguous {
        return Err("is on a GPU, and is not contiguous in C order".into());
    }
    let span = Span {
        address: tensor.data_ptr().expose_provenance().wrapping_add(tensor.byte_offset() as usize),
        count: tensor.num_elements(),
        element: Element::of_dlpack(tensor.dtype()).ok_or("has elements that are not whole bytes")?,
        shape: digest(tensor.shape().iter().map(|&length| length as u64)),
        // A result written to a copy would be lost.
        is_writable: !imported.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED),
        is_on_device,
    };
    let axis = |(&length, &stride): (&i64, &i64)| (length as usize, stride as isize * span.element.size as isize);
    let strides = tensor.strides().filter(|_| !is_contiguous);
    let axes = strides.map(|strides| tensor.shape().iter().zip(strides).map(axis).collect());
    Array::new(span, axes, Keeper::Dlpack(imported.into_deleter()))
}
