//! The types of arrays' elements, from each protocol's way of naming them.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use dlpark::ffi::{DLDataType, DLDataTypeCode};
use pyo3::prelude::*;
use tutti_core::{DataType, Meaning};
use tutti_reduce::Located;

/// What an element means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Number,
    Bool,
    /// Two numbers.
    Complex,
    /// A number and a location.
    Located,
    /// Bytes that can only be moved, with a hash of their type's name.
    Opaque(u64),
}

/// The type of an array's elements.
#[pyclass(frozen, from_py_object, module = "tutti_ccl._native")]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Element {
    pub kind: Kind,
    pub data_type: DataType,
    /// In bytes.
    pub size: usize,
}

#[pymethods]
impl Element {
    /// The type that NumPy or PyTorch calls `name`.
    #[new]
    pub fn named(name: &str, size: usize) -> Self {
        match name {
            "bool" => Self::BOOL,
            "complex32" => Self::complex(DataType::F16),
            "complex64" => Self::complex(DataType::F32),
            "complex128" => Self::complex(DataType::F64),
            "float8_e4m3fn" => Self::number(DataType::F8E4M3),
            "float8_e5m2" => Self::number(DataType::F8E5M2),
            _ => DataType::named(name).map_or_else(|| Self::opaque(name, size), Self::number),
        }
    }
}

impl Element {
    const BOOL: Self = Self { kind: Kind::Bool, data_type: DataType::U8, size: 1 };
    pub const BYTE: Self = Self::number(DataType::U8);

    const fn number(data_type: DataType) -> Self {
        Self { kind: Kind::Number, data_type, size: data_type.size() }
    }

    const fn complex(data_type: DataType) -> Self {
        Self { kind: Kind::Complex, data_type, size: 2 * data_type.size() }
    }

    pub fn opaque(name: impl Hash, size: usize) -> Self {
        let mut hasher = DefaultHasher::new();
        (name, size).hash(&mut hasher);
        Self { kind: Kind::Opaque(hasher.finish()), data_type: DataType::U8, size }
    }

    /// The type that the `struct` module's `format` describes, or nothing if it holds references to Python objects.
    pub fn of_format(format: &[u8], size: usize) -> Option<Self> {
        let known = match native(format) {
            b"?" => Some(Self::BOOL),
            [b'Z', code] => number(*code, size / 2).map(Self::complex),
            [code] => number(*code, size).map(Self::number),
            fields => located(fields, size),
        };
        // Every other piece between colons is a field's name.
        let holds_objects = || format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O'));
        known.or_else(|| (!holds_objects()).then(|| Self::opaque(canonical(format), size)))
    }

    /// DLPack's type, unless its elements are parts of a byte.
    pub fn of_dlpack(DLDataType { code, bits, lanes }: DLDataType) -> Option<Self> {
        let total = usize::from(bits) * usize::from(lanes);
        let name = match code {
            _ if lanes != 1 => format!("{} {bits} {lanes}", code.0),
            DLDataTypeCode::INT => format!("int{bits}"),
            DLDataTypeCode::UINT => format!("uint{bits}"),
            DLDataTypeCode::FLOAT => format!("float{bits}"),
            DLDataTypeCode::BFLOAT => format!("bfloat{bits}"),
            DLDataTypeCode::COMPLEX => format!("complex{bits}"),
            DLDataTypeCode::BOOL if bits == 8 => "bool".into(),
            DLDataTypeCode::FLOAT8_E4M3FN => "float8_e4m3fn".into(),
            DLDataTypeCode::FLOAT8_E5M2 => "float8_e5m2".into(),
            _ => format!("{} {bits}", code.0),
        };
        total.is_multiple_of(8).then(|| Self::named(&name, total / 8))
    }

    /// What ranks must agree on besides `data_type`.
    pub fn meaning(self) -> Meaning {
        match self.kind {
            Kind::Number => Meaning::NUMBER,
            Kind::Bool => Meaning::BOOL,
            Kind::Complex => Meaning::COMPLEX,
            Kind::Located => Meaning::LOCATED,
            Kind::Opaque(hash) => Meaning::opaque(hash),
        }
    }

    /// How many of `data_type` carry one element.
    pub fn lanes(self) -> usize {
        self.size / self.data_type.size()
    }
}

/// The mark of this machine's byte order.
const OWN: u8 = if cfg!(target_endian = "little") { b'<' } else { b'>' };

/// One spelling for the formats of one type. NumPy's depends on whether the array is aligned.
fn canonical(format: &[u8]) -> Vec<u8> {
    let mut is_name = false;
    let respell = |&byte: &u8| {
        is_name ^= byte == b':';
        match byte {
            _ if is_name => Some(byte),
            b'@' | b'=' | b'^' | OWN => None,
            b'l' => Some(b'q'),
            b'L' => Some(b'Q'),
            _ => Some(byte),
        }
    };
    format.iter().filter_map(respell).collect()
}

/// `format` without its mark of byte order, if that order is this machine's.
fn native(format: &[u8]) -> &[u8] {
    match format {
        [b'@' | b'=' | b'^' | OWN, rest @ ..] => rest,
        _ => format,
    }
}

fn number(code: u8, size: usize) -> Option<DataType> {
    use DataType::*;
    let family: &[DataType] = match code {
        b'e' | b'f' | b'd' => &[F64, F32, F16],
        b'b' | b'h' | b'i' | b'l' | b'q' | b'n' => &[I64, I32, I16, I8],
        b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' => &[U8, U64, U32, U16],
        _ => &[],
    };
    family.iter().copied().find(|member| member.size() == size)
}

/// Recognises the record that `tutti_ccl.located` makes, such as `T{f:value:xxxxL:location:}`.
fn located(format: &[u8], size: usize) -> Option<Element> {
    let (&code, rest) = native(format.strip_prefix(b"T{")?).split_first()?;
    let rest = rest.strip_prefix(b":value:")?.strip_suffix(b":location:}")?;
    let padding = rest.iter().take_while(|&&byte| byte == b'x').count();
    let data_type = number(code, size_of::<u64>().checked_sub(padding)?)?;
    let fits = matches!(native(&rest[padding..]), b"L" | b"Q") && size == size_of::<Located<u64>>();
    fits.then_some(Element { kind: Kind::Located, data_type, size })
}

impl fmt::Display for Element {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Number => write!(out, "{}", self.data_type),
            Kind::Bool => out.write_str("bool"),
            Kind::Complex => write!(out, "complex {}", self.data_type),
            Kind::Located => write!(out, "located {}", self.data_type),
            Kind::Opaque(_) => write!(out, "{}-byte values that are not numbers to Tutti", self.size),
        }
    }
}
