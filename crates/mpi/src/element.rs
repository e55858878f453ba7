//! MPI's predefined datatypes and operations, and the reduction by which Tutti computes each pair of them.

use tutti_core::{Call, Collective, DataType, Meaning, Operation};

/// What a predefined datatype holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    /// It can only be moved.
    Character,
    Byte,
    Integer(DataType),
    Real(DataType),
    /// Two numbers of this type.
    Complex(DataType),
    /// C's `bool` or Fortran's `LOGICAL`, which has one bit pattern for true.
    Logical(DataType),
    /// A value and its index, for `MPI_MINLOC` and `MPI_MAXLOC`.
    Pair(DataType, DataType),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Arithmetic(Operation),
    Bitwise(Operation),
    Logical(Operation),
    WithLocation(Operation),
}

/// What must be done to the elements before and after Tutti reduces them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Conversion {
    /// Every integer but zero becomes one, so that a bitwise operation is the logical one.
    ToTruthValues,
    /// Pairs with an index of this type become [`tutti_reduce::Located`], and back.
    ToLocated(DataType),
}

#[derive(Clone, Copy)]
pub struct Reduction {
    pub data_type: DataType,
    meaning: Meaning,
    operation: Operation,
    /// How many of Tutti's elements make one of MPI's.
    pub lanes: usize,
    pub conversion: Option<Conversion>,
}

impl Element {
    /// Its bytes, without padding.
    pub fn size(self) -> usize {
        match self {
            Self::Character | Self::Byte => 1,
            Self::Integer(number) | Self::Real(number) | Self::Logical(number) => number.size(),
            Self::Complex(number) => 2 * number.size(),
            Self::Pair(value, index) => value.size() + index.size(),
        }
    }
}

impl Reduction {
    /// Nothing for the product of complex numbers, and for what the standard does not define.
    #[inline]
    pub fn of(element: Element, op: Op) -> Option<Self> {
        let plain =
            |data_type, operation| Self { data_type, meaning: Meaning::NUMBER, operation, lanes: 1, conversion: None };
        Some(match (element, op) {
            (Element::Integer(number) | Element::Real(number), Op::Arithmetic(operation))
            | (Element::Integer(number), Op::Bitwise(operation))
            | (Element::Logical(number), Op::Logical(operation)) => plain(number, operation),
            (Element::Byte, Op::Bitwise(operation)) => plain(DataType::U8, operation),
            (Element::Integer(number), Op::Logical(operation)) => {
                Self { conversion: Some(Conversion::ToTruthValues), ..plain(number, operation) }
            }
            (Element::Complex(number), Op::Arithmetic(Operation::Sum)) => {
                Self { meaning: Meaning::COMPLEX, lanes: 2, ..plain(number, Operation::Sum) }
            }
            (Element::Pair(value, index), Op::WithLocation(operation)) => Self {
                meaning: Meaning::LOCATED,
                conversion: Some(Conversion::ToLocated(index)),
                ..plain(value, operation)
            },
            _ => return None,
        })
    }

    /// A call on `count` of MPI's elements, without buffers.
    #[inline]
    pub fn call(&self, collective: Collective, count: usize) -> Call {
        Call {
            meaning: self.meaning,
            ..Call::new(collective, self.data_type, self.operation, count.saturating_mul(self.lanes))
        }
    }
}
