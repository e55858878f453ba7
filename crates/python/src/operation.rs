//! Fits a reduction to a type of element, including the types that the kernels do not know.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
use tutti_core::{DataType, Operation};
use tutti_reduce::{F8E4M3, F8E5M2, bf16, f16};

use crate::element::{Element, Kind};
use crate::error::invalid;

/// What the runtime is to compute for `op`, which is a name or has a `factor`; and the bits of that factor.
pub fn resolve(op: &Bound<'_, PyAny>, element: Element) -> PyResult<(Operation, u64)> {
    use Operation::*;
    let unknown = || {
        let names = Operation::ALL.iter().filter(|&&it| it != PremulSum).map(|it| it.name()).collect::<Vec<_>>();
        invalid(format!("op is {op:?}, but must be a PremulSum or one of {}", names.join(", ")))
    };
    let (asked, factor) = match op.cast::<PyString>() {
        Ok(name) if name.is(intern!(op.py(), "sum")) => (Sum, None),
        Ok(name) => (Operation::named(name.to_str()?).filter(|&it| it != PremulSum).ok_or_else(unknown)?, None),
        Err(_) => (PremulSum, Some(op.getattr(intern!(op.py(), "factor")).map_err(|_| unknown())?)),
    };
    let operation = match (element.kind, asked) {
        (Kind::Located, MinLoc | MaxLoc) => asked,
        (_, MinLoc | MaxLoc) => {
            return Err(invalid(format!("op {asked} needs elements of a type from located(), not {element}")));
        }
        (Kind::Number, _) | (Kind::Complex, Sum | Average | PremulSum) | (Kind::Bool, Xor) => asked,
        (Kind::Bool, Sum | Max | Or) => Max,
        (Kind::Bool, Product | Min | And) => Min,
        _ => return Err(invalid(format!("op {asked} is not defined for {element}"))),
    };
    Ok((operation, factor.map_or(Ok(0), |factor| bits(&factor, element.data_type))?))
}

fn bits(factor: &Bound<'_, PyAny>, data_type: DataType) -> PyResult<u64> {
    let float = || factor.extract::<f64>();
    let bits = match data_type {
        DataType::F64 => float().map(f64::to_bits),
        DataType::F32 => float().map(|it| (it as f32).to_bits().into()),
        DataType::F16 => float().map(|it| f16::from_f64(it).to_bits().into()),
        DataType::Bf16 => float().map(|it| bf16::from_f64(it).to_bits().into()),
        DataType::F8E4M3 => float().map(|it| F8E4M3::from_f32(it as f32).to_bits().into()),
        DataType::F8E5M2 => float().map(|it| F8E5M2::from_f32(it as f32).to_bits().into()),
        // Integers wrap, so only the low bits of a factor matter.
        _ => factor.extract::<i128>().map(|it| it as u64 & u64::MAX >> (64 - 8 * data_type.size())),
    };
    bits.map_err(|_| invalid(format!("the factor {factor:?} cannot multiply {data_type}")))
}
