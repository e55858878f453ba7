//! What a fold must give, one element at a time, from the definitions of the formats.

use std::cmp::Ordering;

use tutti_reduce::{DataType, Factors, Operation};

/// A binary floating-point format.
#[derive(Clone, Copy)]
pub struct Layout {
    pub mantissa: u32,
    pub sign: u64,
    pub largest: u64,
    pub infinity: Option<u64>,
    pub nan: u64,
    bias: i32,
    saturates: bool,
}

impl Layout {
    pub fn of(data_type: DataType) -> Option<Self> {
        let (exponent, mantissa) = match data_type {
            DataType::F8E4M3 => (4, 3),
            DataType::F8E5M2 => (5, 2),
            DataType::F16 => (5, 10),
            DataType::Bf16 => (8, 7),
            DataType::F32 => (8, 23),
            DataType::F64 => (11, 52),
            _ => return None,
        };
        let top = ((1 << exponent) - 1) << mantissa;
        let (largest, infinity, nan) = match data_type {
            DataType::F8E4M3 => (0x7e, None, 0x7f),
            _ => (top - 1, Some(top), top | 1 << (mantissa - 1)),
        };
        let (sign, bias) = (1 << (exponent + mantissa), (1 << (exponent - 1)) - 1);
        Some(Self { mantissa, sign, largest, infinity, nan, bias, saturates: data_type.size() == 1 })
    }

    pub fn one(self) -> u64 {
        (self.bias as u64) << self.mantissa
    }

    /// The value that these bits would have if no pattern were special.
    pub fn magnitude(self, bits: u64) -> f64 {
        let (exponent, fraction) = ((bits >> self.mantissa) as i32, bits & ((1 << self.mantissa) - 1));
        let significand = fraction as f64 / (1_u64 << self.mantissa) as f64 + f64::from(exponent.min(1));
        significand * f64::from_bits(((exponent.max(1) - self.bias + 1023) as u64) << 52)
    }

    pub fn decode(self, bits: u64) -> f64 {
        let magnitude = match bits & !self.sign {
            finite if finite <= self.largest => self.magnitude(finite),
            other if Some(other) == self.infinity => f64::INFINITY,
            _ => f64::NAN,
        };
        if bits & self.sign == 0 { magnitude } else { -magnitude }
    }

    /// The nearest value, found by bisection.
    pub fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.nan;
        }
        if self.mantissa == 52 {
            return value.to_bits();
        }
        let sign = if value.is_sign_negative() { self.sign } else { 0 };
        if value.is_infinite() {
            return sign | self.infinity.unwrap_or(self.largest);
        }
        let (mut below, mut above) = (0, self.largest + u64::from(!self.saturates));
        while above - below > 1 {
            let middle = below.midpoint(above);
            *(if self.magnitude(middle) <= value.abs() { &mut below } else { &mut above }) = middle;
        }
        sign | match value.abs().total_cmp(&self.magnitude(below).midpoint(self.magnitude(above))) {
            Ordering::Less => below,
            Ordering::Equal if below % 2 == 0 => below,
            _ => above,
        }
    }
}

/// An element: the bits of its value, and above them its location if it has one.
pub type Element = u128;

pub struct Reference {
    pub data_type: DataType,
    pub operation: Operation,
    pub factors: Factors,
}

impl Reference {
    pub fn is_located(&self) -> bool {
        matches!(self.operation, Operation::MinLoc | Operation::MaxLoc)
    }

    fn chooses(&self) -> bool {
        self.is_located() || matches!(self.operation, Operation::Min | Operation::Max)
    }

    /// The type of an operand's values.
    pub fn type_of(&self, wide: bool) -> DataType {
        let widens = Layout::of(self.data_type).is_some() && self.data_type.size() < 4 && !self.chooses();
        if wide && widens { DataType::F32 } else { self.data_type }
    }

    pub fn size_of(&self, wide: bool) -> usize {
        if self.is_located() { 16 } else { self.type_of(wide).size() }
    }

    /// The result of `inputs`, each with whether it is wide. Any NaN comes out canonical.
    pub fn fold(&self, inputs: &[(Element, bool)], wide: bool) -> Element {
        if self.chooses() {
            self.choose(inputs)
        } else if Layout::of(self.data_type).is_some() {
            self.fold_floats(inputs, wide).into()
        } else {
            self.fold_integers(inputs, wide).into()
        }
    }

    /// Makes the NaN of a running result comparable, since it may have any bits.
    pub fn canonical(&self, element: Element, wide: bool) -> Element {
        match Layout::of(self.type_of(wide)) {
            Some(layout) if layout.decode(element as u64).is_nan() => element >> 64 << 64 | Element::from(layout.nan),
            _ => element,
        }
    }

    fn mask(&self) -> u64 {
        u64::MAX >> (64 - 8 * self.data_type.size())
    }

    fn integer(&self, bits: u64) -> i128 {
        let signed = matches!(self.data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64);
        let (bits, mask) = (i128::from(bits & self.mask()), i128::from(self.mask()));
        if signed && bits > mask / 2 { bits - mask - 1 } else { bits }
    }

    fn choose(&self, inputs: &[(Element, bool)]) -> Element {
        let greatest = matches!(self.operation, Operation::Max | Operation::MaxLoc);
        let directed = |order: Ordering| if greatest { order.reverse() } else { order };
        let by_value = |a: u64, b: u64| match Layout::of(self.data_type).map(|it| (it.decode(a), it.decode(b))) {
            Some((a, b)) if a.is_nan() || b.is_nan() => b.is_nan().cmp(&a.is_nan()),
            Some((a, b)) => directed(a.total_cmp(&b)),
            None => directed(self.integer(a).cmp(&self.integer(b))),
        };
        let elements = inputs.iter().map(|&(element, _)| element);
        let winner = elements.min_by(|&a, &b| by_value(a as u64, b as u64).then((a >> 64).cmp(&(b >> 64))));
        self.canonical(winner.unwrap(), false)
    }

    fn fold_integers(&self, inputs: &[(Element, bool)], wide: bool) -> u64 {
        let values = inputs.iter().map(|&(bits, wide)| match self.operation {
            Operation::PremulSum if !wide => (bits as u64).wrapping_mul(self.factors.scale),
            _ => bits as u64,
        });
        let result = values.reduce(|a, b| match self.operation {
            Operation::Product => a.wrapping_mul(b),
            Operation::And => a & b,
            Operation::Or => a | b,
            Operation::Xor => a ^ b,
            _ => a.wrapping_add(b),
        });
        let divisor = if self.operation == Operation::Average && !wide { self.factors.divisor } else { 1 };
        (self.integer(result.unwrap()) / i128::from(divisor)) as u64 & self.mask()
    }

    fn fold_floats(&self, inputs: &[(Element, bool)], wide: bool) -> u64 {
        let layout = |wide| Layout::of(self.type_of(wide)).unwrap();
        // f64 has more than twice the digits of f32, so rounding its result again gives what f32 arithmetic would.
        let accumulate = |value: f64| if self.data_type == DataType::F64 { value } else { f64::from(value as f32) };
        let values = inputs.iter().map(|&(bits, wide)| match (self.operation, layout(wide).decode(bits as u64)) {
            (Operation::PremulSum, value) if !wide => accumulate(value * layout(false).decode(self.factors.scale)),
            (_, value) => value,
        });
        let result = values.reduce(|a, b| match self.operation {
            Operation::Product if layout(false).saturates && (a * b).is_finite() => {
                accumulate((a * b).clamp(f32::MIN.into(), f32::MAX.into()))
            }
            Operation::Product => accumulate(a * b),
            _ => accumulate(a + b),
        });
        let divisor = if self.operation == Operation::Average && !wide { self.factors.divisor } else { 1 };
        layout(wide).encode(accumulate(result.unwrap() / accumulate(divisor.into())))
    }
}
