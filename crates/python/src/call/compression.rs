//! Reads the arguments by which a collective asks for compression.

use pyo3::prelude::*;
use tutti_core::{DataType, Meaning, WireFormat};

use crate::array::Array;
use crate::error::invalid;

/// A wire format, and the residual that goes with it.
#[derive(Default)]
pub struct Compression {
    pub format: WireFormat,
    pub residual: Option<Array>,
}

impl Compression {
    pub fn parse(name: Option<&Bound<'_, PyAny>>, residual: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let format = match name.map(|name| (name, name.extract::<&str>())) {
            None => WireFormat::Plain,
            Some((_, Ok("lossless"))) => WireFormat::Lossless,
            Some((_, Ok("int8"))) => WireFormat::Int8,
            Some((name, _)) => {
                return Err(invalid(format!("compression is {name:?}, but must be 'lossless', 'int8' or None")));
            }
        };
        Ok(Self { format, residual: residual.map(borrow_residual).transpose()? })
    }
}

fn borrow_residual(object: &Bound<'_, PyAny>) -> PyResult<Array> {
    let array = Array::borrow("residual", object, true)?;
    let element = array.span.element;
    if (element.data_type, element.meaning()) != (DataType::F32, Meaning::NUMBER) {
        return Err(invalid(format!("residual holds {element}, but must hold float32")));
    }
    if array.staged.is_some() || array.span.is_on_device {
        return Err(invalid("residual must be contiguous, in C order, and in host memory"));
    }
    Ok(array)
}
