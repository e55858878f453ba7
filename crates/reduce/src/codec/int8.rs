//! Quantises floats to a byte each. A block of 32 elements is its scale as a bf16, and then a signed code for each.
//!
//! An element is its code times the scale, and the block's greatest magnitude has the code 126. Three other codes stand
//! for NaN and the infinities. A block that has those, or values so great that they might round to infinity, is marked
//! by the sign of its scale and takes a slower path.
//!
//! A block is taken as four rows of eight elements, and the codes of a column are stored together, so that the loops
//! need no shuffles. The last block of some data is filled up with zeros.

use bytemuck::{Pod, bytes_of, bytes_of_mut, pod_read_unaligned};
use half::{bf16, f16};

pub(super) const BLOCK: usize = 32;
const COLUMNS: usize = 8;
const ROWS: usize = BLOCK / COLUMNS;
const SCALE_BYTES: usize = 2;
const CODED_BYTES: usize = SCALE_BYTES + BLOCK;
const GREATEST_CODE: f32 = 126.0;
const INFINITY: i32 = 127;
const NEGATIVE_INFINITY: i32 = -127;
const NAN: i32 = -128;
const IS_EXTREME: u16 = 0x8000;
/// The greatest residual that is still added, as a share of the block's greatest magnitude. A steady one is under 1/250.
const MOST_RESIDUAL: f32 = 1.0 / 16.0;
const MAGNITUDE: u32 = u32::MAX >> 1;

/// A type that can be quantised. The conversions have no branches, so that they vectorise.
pub(super) trait Element: Pod {
    const GREATEST: f32;
    /// NaN, infinity and negative infinity.
    const SPECIAL: [Self; 3];

    fn widen(self) -> f32;
    /// Rounds a value whose magnitude is at most [`Self::GREATEST`].
    fn narrow(value: f32) -> Self;
}

impl Element for f32 {
    const GREATEST: f32 = Self::MAX;
    const SPECIAL: [Self; 3] = [Self::from_bits(0x7fc0 << 16), Self::INFINITY, Self::NEG_INFINITY];

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }
}

/// Drops the lowest `bits` bits, and rounds to nearest even.
#[inline(always)]
fn shift_rounding(value: u32, bits: u32) -> u32 {
    value.wrapping_add((1 << (bits - 1)) - 1 + (value >> bits & 1)) >> bits
}

impl Element for bf16 {
    const GREATEST: f32 = Self::MAX.to_f32_const();
    const SPECIAL: [Self; 3] = [Self::NAN, Self::INFINITY, Self::NEG_INFINITY];

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self::from_bits(shift_rounding(value.to_bits(), 16) as u16)
    }
}

/// What an f16's bits lack of an f32's mantissa, and of its exponent's bias.
const F16_SHIFT: u32 = 13;
const F16_BIAS: u32 = (127 - 15) << 23;
const F16_LEAST_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();
const F16_LEAST: f32 = f16::MIN_POSITIVE_SUBNORMAL.to_f32_const();

impl Element for f16 {
    const GREATEST: f32 = Self::MAX.to_f32_const();
    const SPECIAL: [Self; 3] = [Self::NAN, Self::INFINITY, Self::NEG_INFINITY];

    #[inline(always)]
    fn widen(self) -> f32 {
        let magnitude = u32::from(self.to_bits() & 0x7fff);
        let bias = if magnitude >= 0x7c00 { 2 * F16_BIAS } else { F16_BIAS };
        let subnormal = (magnitude as i32 as f32 * F16_LEAST).to_bits();
        let bits = if magnitude < 0x400 { subnormal } else { (magnitude << F16_SHIFT) + bias };
        f32::from_bits(bits | u32::from(self.to_bits() & 0x8000) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let normal = shift_rounding(value.abs().to_bits().wrapping_sub(F16_BIAS), F16_SHIFT);
        let subnormal = nearest_integer(value.abs() * (1.0 / F16_LEAST)) & 0x7ff;
        let magnitude = if value.abs() < F16_LEAST_NORMAL { subnormal } else { normal };
        Self::from_bits((magnitude | value.to_bits() >> 16 & 0x8000) as u16)
    }
}

/// A number whose low bits are those of the integer nearest to a small `value`. The sum has no bits below the point.
#[inline(always)]
fn nearest_integer(value: f32) -> u32 {
    (value + (3 << 22) as f32).to_bits()
}

pub(super) fn bytes(count: usize) -> usize {
    count.div_ceil(BLOCK) * CODED_BYTES
}

#[inline(always)]
pub(super) fn encode<T: Element>(plain: &[u8], mut residual: Option<&mut [f32]>, coded: &mut [u8]) -> usize {
    let count = plain.len() / size_of::<T>();
    let coded = coded[..bytes(count)].as_chunks_mut().0;
    let blocks = plain.chunks_exact(BLOCK * size_of::<T>());
    let rest = blocks.remainder();
    for (at, (block, coded)) in blocks.zip(coded.iter_mut()).enumerate() {
        let values = widen::<T>(block);
        match &mut residual {
            Some(residual) => encode_with_residual::<T>(values, &mut residual.as_chunks_mut().0[at], coded),
            None => encode_block::<T>(values, coded),
        }
    }
    if let Some(last) = coded.last_mut().filter(|_| !rest.is_empty()) {
        encode_rest::<T>(rest, residual.map_or(&mut [], |residual| &mut residual[count - count % BLOCK..count]), last);
    }
    bytes(count)
}

#[inline(never)]
fn encode_rest<T: Element>(plain: &[u8], residual: &mut [f32], coded: &mut Coded) {
    let mut block = [T::zeroed(); BLOCK];
    bytes_of_mut(&mut block)[..plain.len()].copy_from_slice(plain);
    let mut padded = [0.0; BLOCK];
    padded[..residual.len()].copy_from_slice(residual);
    encode_with_residual::<T>(block.map(T::widen), &mut padded, coded);
    residual.copy_from_slice(&padded[..residual.len()]);
}

#[inline(always)]
pub(super) fn decode<T: Element>(coded: &[u8], plain: &mut [u8]) -> Option<()> {
    if coded.len() != bytes(plain.len() / size_of::<T>()) {
        return None;
    }
    let coded = coded.as_chunks().0;
    let mut blocks = plain.chunks_exact_mut(BLOCK * size_of::<T>());
    for (block, coded) in (&mut blocks).zip(coded) {
        block.copy_from_slice(bytes_of(&decode_block::<T>(coded)));
    }
    let rest = blocks.into_remainder();
    if !rest.is_empty() {
        rest.copy_from_slice(&bytes_of(&decode_block::<T>(coded.last()?))[..rest.len()]);
    }
    Some(())
}

type Coded = [u8; CODED_BYTES];

#[inline(always)]
fn widen<T: Element>(block: &[u8]) -> [f32; BLOCK] {
    let mut values = [0.0; BLOCK];
    let elements: [T; BLOCK] = pod_read_unaligned(block);
    values.iter_mut().zip(elements).for_each(|(value, element)| *value = element.widen());
    values
}

#[inline(always)]
fn encode_with_residual<T: Element>(mut values: [f32; BLOCK], residual: &mut [f32; BLOCK], coded: &mut Coded) {
    // What was lost of far greater values, such as those of a step that overflowed or was clipped, would drown these.
    if f32::from_bits(greatest_magnitude(residual)) > MOST_RESIDUAL * f32::from_bits(greatest_magnitude(&values)) {
        *residual = [0.0; BLOCK];
    }
    for (value, lost) in values.iter_mut().zip(*residual) {
        // A residual never makes a finite element infinite.
        let sum = *value + lost;
        *value = if sum.abs() <= T::GREATEST { sum } else { *value };
    }
    encode_block::<T>(values, coded);
    for ((lost, value), kept) in residual.iter_mut().zip(values).zip(decode_block::<T>(coded)) {
        let difference = value - kept.widen();
        *lost = if difference.is_nan() { 0.0 } else { difference };
    }
}

#[inline(always)]
fn encode_block<T: Element>(values: [f32; BLOCK], coded: &mut Coded) {
    let greatest = greatest_magnitude(&values);
    // This leaves room for the rounding of the scale. A NaN's bits are greater than any number's.
    if greatest > (T::GREATEST * 0.99).to_bits() {
        return encode_extreme(values, coded);
    }
    let (scale, codes) = quantise(&values, greatest);
    pack(scale, codes, coded);
}

/// As bits.
#[inline(always)]
fn greatest_magnitude(values: &[f32; BLOCK]) -> u32 {
    values.iter().fold(0, |greatest, value| greatest.max(value.to_bits() & MAGNITUDE))
}

/// The scale's bits, and the codes in the low bytes. The values are finite.
#[inline(always)]
fn quantise(values: &[f32; BLOCK], greatest: u32) -> (u16, [u32; BLOCK]) {
    // The scale is off by at most a 256th, so the greatest code is still 126. A subnormal one has no reciprocal.
    let scale = bf16::narrow((f32::from_bits(greatest) * (1.0 / GREATEST_CODE)).max(f32::MIN_POSITIVE));
    let reciprocal = 1.0 / scale.widen();
    let mut codes = [0; BLOCK];
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = nearest_integer(value * reciprocal));
    (scale.to_bits(), codes)
}

#[cold]
fn encode_extreme(values: [f32; BLOCK], coded: &mut Coded) {
    let finite = values.map(|value| if value.is_finite() { value } else { 0.0 });
    let (scale, mut codes) = quantise(&finite, greatest_magnitude(&finite));
    for (code, value) in codes.iter_mut().zip(values) {
        match value {
            f32::INFINITY => *code = INFINITY.cast_unsigned(),
            f32::NEG_INFINITY => *code = NEGATIVE_INFINITY.cast_unsigned(),
            _ if value.is_nan() => *code = NAN.cast_unsigned(),
            _ => {}
        }
    }
    pack(scale | IS_EXTREME, codes, coded);
}

#[inline(always)]
fn pack(head: u16, codes: [u32; BLOCK], coded: &mut Coded) {
    let mut columns = [0_u32; COLUMNS];
    for (row, codes) in codes.as_chunks::<COLUMNS>().0.iter().enumerate() {
        columns.iter_mut().zip(codes).for_each(|(column, code)| *column |= (code & 0xff) << (8 * row));
    }
    coded[..SCALE_BYTES].copy_from_slice(&head.to_ne_bytes());
    coded[SCALE_BYTES..].copy_from_slice(bytes_of(&columns));
}

#[inline(always)]
fn unpack(coded: &Coded) -> (u16, [i32; BLOCK]) {
    let columns: [i32; COLUMNS] = pod_read_unaligned(&coded[SCALE_BYTES..]);
    let mut codes = [0; BLOCK];
    for (row, codes) in codes.as_chunks_mut::<COLUMNS>().0.iter_mut().enumerate() {
        codes.iter_mut().zip(columns).for_each(|(code, column)| *code = column << (8 * (ROWS - 1 - row)) >> 24);
    }
    (pod_read_unaligned(&coded[..SCALE_BYTES]), codes)
}

#[inline(always)]
fn decode_block<T: Element>(coded: &Coded) -> [T; BLOCK] {
    let (head, codes) = unpack(coded);
    if head & IS_EXTREME != 0 {
        return decode_extreme(coded);
    }
    let scale = bf16::from_bits(head).widen();
    let mut block = [T::zeroed(); BLOCK];
    block.iter_mut().zip(codes).for_each(|(element, code)| *element = T::narrow(code as f32 * scale));
    block
}

#[cold]
#[inline(never)]
fn decode_extreme<T: Element>(coded: &Coded) -> [T; BLOCK] {
    let (head, codes) = unpack(coded);
    let scale = bf16::from_bits(head & !IS_EXTREME).widen();
    let [nan, infinity, negative_infinity] = T::SPECIAL;
    codes.map(|code| match code {
        NAN => nan,
        INFINITY => infinity,
        NEGATIVE_INFINITY => negative_infinity,
        _ => T::narrow((code as f32 * scale).clamp(-T::GREATEST, T::GREATEST)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_conversions_of_f16_are_those_of_the_half_crate() {
        for half in (0..=u16::MAX).map(f16::from_bits) {
            let wide = half.widen();
            assert!(wide.to_bits() == half.to_f32().to_bits() || (wide.is_nan() && half.is_nan()), "{half}");
            let next = f16::from_bits(half.to_bits().wrapping_add(1)).to_f32();
            let tie = wide.midpoint(next);
            for value in [wide, tie, tie.next_up(), tie.next_down()].into_iter().filter(|it| it.abs() <= f16::GREATEST)
            {
                assert_eq!(f16::narrow(value).to_bits(), f16::from_f32(value).to_bits(), "{value}");
            }
        }
    }
}
