//! The instructions that compute one value in each thread from up to four others.
//!
//! A register holds 64 bits, of which an instruction reads as many as its type has. A predicate is one bit.

use super::{Lanes, WARP};

/// A function of four operands.
pub trait Arithmetic: Send + Sync {
    fn one(&self, operands: [u64; 4]) -> u64;
    fn all(&self, operands: [&Lanes; 4], results: &mut Lanes);
}

impl<F: Fn(u64, u64, u64, u64) -> u64 + Send + Sync> Arithmetic for F {
    fn one(&self, [a, b, c, d]: [u64; 4]) -> u64 {
        self(a, b, c, d)
    }

    fn all(&self, [a, b, c, d]: [&Lanes; 4], results: &mut Lanes) {
        for lane in 0..WARP {
            results[lane] = self(a[lane], b[lane], c[lane], d[lane]);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy, Debug)]
pub struct Type {
    pub kind: Kind,
    pub bits: u32,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        if name == "pred" {
            return Some(Self { kind: Kind::Unsigned, bits: 1 });
        }
        let kind = match name.get(..1)? {
            "b" | "u" => Kind::Unsigned,
            "s" => Kind::Signed,
            "f" => Kind::Float,
            _ => return None,
        };
        let bits = name[1..].parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))?;
        Some(Self { kind, bits })
    }

    pub fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    /// The bit that makes a value negative, if any.
    fn sign(self) -> u64 {
        u64::from(self.kind == Kind::Signed) << (self.bits - 1)
    }

    /// The value in 64 bits.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        ((value & self.mask()) ^ self.sign()).wrapping_sub(self.sign())
    }

    /// A number that orders as the value does.
    #[inline(always)]
    fn rank(self, value: u64) -> u64 {
        (value & self.mask()) ^ self.sign()
    }

    fn exact(self, value: u64) -> i128 {
        if self.kind == Kind::Signed { (self.extend(value) as i64).into() } else { self.extend(value).into() }
    }
}

/// Boxes a closure of one to four operands.
macro_rules! of {
    (|$a:ident| $body:expr) => {
        of!(|$a, _b, _c, _d| $body)
    };
    (|$a:ident, $b:ident| $body:expr) => {
        of!(|$a, $b, _c, _d| $body)
    };
    (|$a:ident, $b:ident, $c:ident| $body:expr) => {
        of!(|$a, $b, $c, _d| $body)
    };
    (|$a:ident, $b:ident, $c:ident, $d:ident| $body:expr) => {
        Box::new(move |$a: u64, $b: u64, $c: u64, $d: u64| $body) as Box<dyn Arithmetic>
    };
}

pub fn copy() -> Box<dyn Arithmetic> {
    of!(|a| a)
}

pub fn plus(amount: u64) -> Box<dyn Arithmetic> {
    of!(|a| a.wrapping_add(amount))
}

/// The field of this type that starts at bit `shift`.
pub fn extract(field: Type, shift: u32) -> Box<dyn Arithmetic> {
    of!(|a| field.extend(a >> shift))
}

/// The first operand, with that field replaced by the second.
pub fn insert(field: Type, shift: u32) -> Box<dyn Arithmetic> {
    let mask = field.mask() << shift;
    of!(|a, b| (a & !mask) | (b << shift & mask))
}

/// The operands side by side, lowest first, each of `bits` bits.
pub fn join(bits: u32) -> Box<dyn Arithmetic> {
    let mask = u64::MAX >> (64 - bits);
    let place = move |part: u64, index: u32| (part & mask).unbounded_shl(index * bits);
    of!(|a, b, c, d| place(a, 0) | place(b, 1) | place(c, 2) | place(d, 3))
}

/// The instruction whose name has these parts, unless it is unknown.
pub fn named(parts: &[&str]) -> Option<Box<dyn Arithmetic>> {
    let (last, name) = parts.split_last()?;
    let ty = Type::named(last)?;
    match (name, ty.kind, ty.bits) {
        (["mov"], ..) => Some(copy()),
        (["selp"], ..) => Some(of!(|a, b, choice| if choice & 1 == 1 { a } else { b })),
        (["cvt", modifiers @ .., to], ..) => conversion(modifiers, Type::named(to)?, ty),
        (_, Kind::Float, 32) => single(name),
        (_, Kind::Float, 64) => double(name),
        (_, Kind::Float, _) => None,
        _ => integer(name, ty),
    }
}

fn integer(name: &[&str], ty: Type) -> Option<Box<dyn Arithmetic>> {
    let mask = ty.mask();
    let bits = ty.bits;
    Some(match name {
        ["add"] => of!(|a, b| a.wrapping_add(b)),
        ["sub"] => of!(|a, b| a.wrapping_sub(b)),
        ["neg"] => of!(|a| a.wrapping_neg()),
        ["mul", "lo"] => of!(|a, b| a.wrapping_mul(b)),
        ["mad", "lo"] => of!(|a, b, c| a.wrapping_mul(b).wrapping_add(c)),
        ["mul", "wide"] => of!(|a, b| ty.extend(a).wrapping_mul(ty.extend(b))),
        ["mul", "hi"] => of!(|a, b| (ty.exact(a).wrapping_mul(ty.exact(b)) >> bits) as u64),
        // Dividing by zero gives an unspecified value, and threads that are not running divide too.
        ["div"] => of!(|a, b| ty.exact(a).checked_div(ty.exact(b)).unwrap_or(-1) as u64),
        ["rem"] => of!(|a, b| ty.exact(a).checked_rem(ty.exact(b)).unwrap_or(-1) as u64),
        ["min"] => of!(|a, b| if ty.rank(a) < ty.rank(b) { a } else { b }),
        ["max"] => of!(|a, b| if ty.rank(a) > ty.rank(b) { a } else { b }),
        ["and"] => of!(|a, b| a & b),
        ["or"] => of!(|a, b| a | b),
        ["xor"] => of!(|a, b| a ^ b),
        ["not"] => of!(|a| !a),
        ["shl"] => of!(|a, b| a.unbounded_shl(b as u32)),
        ["shr"] if ty.kind == Kind::Signed => of!(|a, b| (ty.extend(a) as i64).unbounded_shr(b as u32) as u64),
        ["shr"] => of!(|a, b| (a & mask).unbounded_shr(b as u32)),
        ["popc"] => of!(|a| (a & mask).count_ones().into()),
        ["clz"] => of!(|a| ((a & mask).leading_zeros() - (64 - bits)).into()),
        ["brev"] => of!(|a| a.reverse_bits() >> (64 - bits)),
        ["bfind", "shiftamt"] if ty.kind == Kind::Unsigned => {
            of!(|a| (a & mask).checked_ilog2().map_or(u64::MAX, |highest| (bits - 1 - highest).into()))
        }
        ["bfi"] => of!(|field, base, start, length| {
            let place = (!u64::MAX.unbounded_shl(length as u32 & 0xff)).unbounded_shl(start as u32 & 0xff);
            (base & !place) | (field.unbounded_shl(start as u32 & 0xff) & place)
        }),
        ["prmt"] => of!(|low, high, selectors| permute(low & mask | high << 32, selectors)),
        ["setp", "eq"] => of!(|a, b| ((a ^ b) & mask == 0).into()),
        ["setp", "ne"] => of!(|a, b| ((a ^ b) & mask != 0).into()),
        ["setp", "lt"] => of!(|a, b| (ty.rank(a) < ty.rank(b)).into()),
        ["setp", "le"] => of!(|a, b| (ty.rank(a) <= ty.rank(b)).into()),
        ["setp", "gt"] => of!(|a, b| (ty.rank(a) > ty.rank(b)).into()),
        ["setp", "ge"] => of!(|a, b| (ty.rank(a) >= ty.rank(b)).into()),
        _ => return None,
    })
}

/// Each of four selectors picks one of the eight bytes, or with its high bit that byte's sign.
#[inline(always)]
fn permute(bytes: u64, selectors: u64) -> u64 {
    let pick = |index: u64| {
        let selector = selectors >> (4 * index);
        let byte = bytes >> (8 * (selector & 7)) & 0xff;
        (if selector & 8 == 0 { byte } else { (byte >> 7) * 0xff }) << (8 * index)
    };
    pick(0) | pick(1) | pick(2) | pick(3)
}

/// Defines the instructions of one float type. Only those that round to nearest and keep subnormals are known.
macro_rules! floats {
    ($function:ident, $float:ty, $bits:ty) => {
        fn $function(name: &[&str]) -> Option<Box<dyn Arithmetic>> {
            let read = |bits: u64| <$float>::from_bits(bits as $bits);
            // A GPU returns one NaN of its own, whatever the operands were.
            let write = |value: $float| u64::from(if value.is_nan() { <$bits>::MAX >> 1 } else { value.to_bits() });
            Some(match name {
                ["add", "rn"] => of!(|a, b| write(read(a) + read(b))),
                ["sub", "rn"] => of!(|a, b| write(read(a) - read(b))),
                ["mul", "rn"] => of!(|a, b| write(read(a) * read(b))),
                ["div", "rn"] => of!(|a, b| write(read(a) / read(b))),
                ["rcp", "rn"] => of!(|a| write(1.0 / read(a))),
                ["setp", "eq"] => of!(|a, b| (read(a) == read(b)).into()),
                ["setp", "lt"] => of!(|a, b| (read(a) < read(b)).into()),
                ["setp", "gt"] => of!(|a, b| (read(a) > read(b)).into()),
                ["setp", "nan"] => of!(|a, b| (read(a).is_nan() | read(b).is_nan()).into()),
                ["setp", "num"] => of!(|a, b| (!read(a).is_nan() & !read(b).is_nan()).into()),
                _ => return None,
            })
        }
    };
}
floats!(single, f32, u32);
floats!(double, f64, u64);

fn conversion(modifiers: &[&str], to: Type, from: Type) -> Option<Box<dyn Arithmetic>> {
    use Kind::{Float, Signed, Unsigned};
    Some(match (modifiers, (to.kind, to.bits), (from.kind, from.bits)) {
        ([], (Signed | Unsigned, _), (Signed | Unsigned, _)) => of!(|a| to.extend(from.extend(a))),
        (["rn"], (Float, 32), (Unsigned, 32)) => of!(|a| (a as u32 as f32).to_bits().into()),
        (["rn"], (Float, 64), (Unsigned, 32)) => of!(|a| f64::from(a as u32).to_bits()),
        ([], (Float, 32), (Float, 16)) => of!(|a| from_half(a as u16).to_bits().into()),
        (["rn"], (Float, 16), (Float, 32)) => of!(|a| to_half(f32::from_bits(a as u32)).into()),
        _ => return None,
    })
}

/// The least f16 above zero.
const HALF_STEP: f32 = 1.0 / (1 << 24) as f32;

fn from_half(bits: u16) -> f32 {
    let fraction = f32::from(bits & 0x3ff);
    let size = match bits >> 10 & 0x1f {
        0 => fraction * HALF_STEP,
        31 if fraction == 0.0 => f32::INFINITY,
        31 => return f32::from_bits(u32::MAX >> 1),
        exponent => (1024.0 + fraction) * HALF_STEP * (1_u32 << (exponent - 1)) as f32,
    };
    if bits >> 15 == 1 { -size } else { size }
}

fn to_half(value: f32) -> u16 {
    if value.is_nan() {
        return u16::MAX >> 1;
    }
    let size = value.abs().min(65536.0);
    // How often the spacing of f16s has doubled by this size.
    let doublings = (size.to_bits() >> 23).saturating_sub(127 - 14);
    let steps = (size / HALF_STEP / (1_u32 << doublings) as f32).round_ties_even() as u16;
    u16::from(value.is_sign_negative()) << 15 | (steps + (doublings << 10) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instructions_give_the_values_that_ptx_defines() {
        let cases: [(&str, [u64; 4], u32); 12] = [
            ("shr.s32", [0x8000_0000, 40, 0, 0], u32::MAX),
            ("shr.u32", [0x1_8000_0000, 31, 0, 0], 1),
            ("setp.lt.s16", [0xffff, 0, 0, 0], 1),
            ("setp.lt.u16", [0xffff, 0, 0, 0], 0),
            ("mul.hi.u64", [u64::MAX, u64::MAX, 0, 0], u32::MAX - 1),
            ("div.s64", [-7_i64 as u64, 2, 0, 0], -3_i32 as u32),
            ("cvt.s32.s8", [0x180, 0, 0, 0], -128_i32 as u32),
            ("prmt.b32", [0x8003_0201, 0x0807_0605, 0xb470, 0], 0xff05_0801),
            ("bfi.b32", [0xf, 0, 4, 2], 0x30),
            ("bfind.shiftamt.u32", [0x4000_0000, 0, 0, 0], 1),
            ("cvt.rn.f16.f32", [65520_f32.to_bits() as u64, 0, 0, 0], 0x7c00),
            ("cvt.rn.f16.f32", [2049_f32.to_bits() as u64, 0, 0, 0], 0x6800),
        ];
        for (name, operands, expected) in cases {
            assert_eq!(named(&Vec::from_iter(name.split('.'))).unwrap().one(operands) as u32, expected, "{name}");
        }
    }

    #[test]
    fn every_half_survives_widening() {
        for bits in (0..=u16::MAX).filter(|bits| bits & 0x7fff <= 0x7c00) {
            assert_eq!(to_half(from_half(bits)), bits);
        }
    }
}
