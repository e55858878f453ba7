//! Inputs, and the results that they must give, worked out in plain arithmetic without the library's kernels.
//!
//! Integers take any value. Floats are small whole numbers, whose sums and products are exact in `f32` in any order,
//! so there is one right answer and no tolerance. Across hosts a host's share is rounded to the element type, so there
//! the inputs are few and small enough for that to be exact too.

use std::ops::Range;

use tutti_reduce::{DataType, F8E4M3, F8E5M2, Operation, bf16, f16};

use super::case::{Case, Piece};

/// Inputs repeat after this many elements, so that large buffers are filled and compared at the speed of memory.
/// It is prime, so that data misplaced by any slice or segment still differs.
const PERIOD: usize = 4093;

/// The data of one checked call. All ranks use the same seed.
pub struct Values {
    pub case: Case,
    pub seed: u64,
    pub spans_hosts: bool,
}

/// SplitMix64's finaliser.
fn mix(word: u64) -> u64 {
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

/// `rank`'s factor in a pre-multiplied sum.
fn factor(rank: usize) -> i128 {
    1 + rank as i128 % 3
}

/// The bits of `rank`'s factor.
pub fn scale(data_type: DataType, rank: usize) -> u64 {
    encode(data_type, factor(rank), 1)
}

/// The value that an integer type holds for the low bits of `number`.
fn wrap(data_type: DataType, number: i128) -> i128 {
    let unused = 128 - 8 * data_type.size() as u32;
    match data_type {
        DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64 => number << unused >> unused,
        _ => ((number as u128) << unused >> unused) as i128,
    }
}

/// The bits of `number / divisor`.
fn encode(data_type: DataType, number: i128, divisor: usize) -> u64 {
    let single = || number as i64 as f32 / divisor as f32;
    match data_type {
        DataType::F64 => (number as i64 as f64 / divisor as f64).to_bits(),
        DataType::F32 => single().to_bits().into(),
        DataType::F16 => f16::from_f32(single()).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(single()).to_bits().into(),
        DataType::F8E4M3 => F8E4M3::from_f32(single()).to_bits().into(),
        DataType::F8E5M2 => F8E5M2::from_f32(single()).to_bits().into(),
        _ => (wrap(data_type, number) / divisor as i128) as u64 & (u64::MAX >> (64 - 8 * data_type.size())),
    }
}

impl Values {
    /// Writes the inputs of a piece with one source.
    pub fn fill(&self, buffer: &mut [u8], piece: &Piece) {
        let cycle = self.cycle(piece, |index| {
            let (number, location) = self.input(piece.sources.start, index);
            (encode(self.case.data_type, number, 1), location)
        });
        for run in buffer[self.bytes(piece)].chunks_mut(cycle.len().max(1)) {
            run.copy_from_slice(&cycle[..run.len()]);
        }
    }

    /// How many elements of the piece are not what they must be.
    pub fn count_wrong(&self, buffer: &[u8], piece: &Piece) -> usize {
        let cycle = self.cycle(piece, |index| self.result(piece.sources.clone(), index));
        let size = self.case.element_size();
        let runs = buffer[self.bytes(piece)].chunks(cycle.len().max(1)).filter(|run| !cycle.starts_with(run));
        runs.map(|run| run.chunks(size).zip(cycle.chunks(size)).filter(|(got, due)| got != due).count()).sum()
    }

    fn bytes(&self, piece: &Piece) -> Range<usize> {
        piece.place.start * self.case.element_size()..piece.place.end * self.case.element_size()
    }

    /// The first period of a piece, given each element's bits and location.
    fn cycle(&self, piece: &Piece, element: impl Fn(usize) -> (u64, u64)) -> Vec<u8> {
        let size = self.case.data_type.size();
        let mut bytes = Vec::new();
        for at in 0..piece.place.len().min(PERIOD) {
            let (bits, location) = element((piece.from + at) % PERIOD);
            let significant = if cfg!(target_endian = "little") { 0..size } else { 8 - size..8 };
            bytes.extend(&bits.to_ne_bytes()[significant]);
            if self.case.is_located() {
                bytes.extend(&[0; 8][size..]);
                bytes.extend(location.to_ne_bytes());
            }
        }
        bytes
    }

    /// An element of `rank`'s input, and its location.
    fn input(&self, rank: usize, index: usize) -> (i128, u64) {
        let Case { data_type, operation, ranks, .. } = self.case;
        let shared = mix(self.seed << 32 | index as u64);
        let random = mix(shared ^ mix(rank as u64 + 1));
        let signed = |magnitude: u64| if random >> 63 == 0 { magnitude.into() } else { -i128::from(magnitude) };
        let is_chosen = (rank + shared as usize % ranks) % ranks < 4;
        let number = match (data_type, operation) {
            // Few values make many ties for the locations to break.
            (_, Operation::MinLoc | Operation::MaxLoc) if data_type.is_float() => signed(1 + random % 2),
            (_, Operation::MinLoc | Operation::MaxLoc) => wrap(data_type, signed(1 + random % 2)),
            // Only four ranks give more than a sign, however many there are.
            (_, Operation::Product) if data_type.is_float() => {
                signed(if is_chosen { 1 + random % if self.spans_hosts { 2 } else { 4 } } else { 1 })
            }
            // Even factors would soon leave nothing but zero.
            (_, Operation::Product) => wrap(data_type, (random | 1).into()),
            (_, Operation::Sum) if self.spans_hosts && data_type.is_float() && data_type.size() <= 2 => {
                signed(if is_chosen { 1 + random % if data_type.size() == 1 { 2 } else { 64 } } else { 0 })
            }
            (DataType::F8E4M3 | DataType::F8E5M2, _) => signed(1 + random % 8),
            _ if data_type.is_float() => signed(1 + random % 256),
            _ => wrap(data_type, random.into()),
        };
        (number, mix(random))
    }

    /// The bits and the location of an element that `sources` contribute to.
    fn result(&self, sources: Range<usize>, index: usize) -> (u64, u64) {
        let Case { data_type, operation, .. } = self.case;
        let divisor = if operation == Operation::Average { sources.len() } else { 1 };
        let term = |rank| {
            let (number, location) = self.input(rank, index);
            (if operation == Operation::PremulSum { number * factor(rank) } else { number }, location)
        };
        let combine = |left: (i128, u64), right: (i128, u64)| match operation {
            Operation::Product => (left.0.wrapping_mul(right.0), 0),
            Operation::Min | Operation::MinLoc => left.min(right),
            Operation::Max | Operation::MaxLoc => std::cmp::min_by_key(left, right, |&(number, at)| (-number, at)),
            Operation::And => (left.0 & right.0, 0),
            Operation::Or => (left.0 | right.0, 0),
            Operation::Xor => (left.0 ^ right.0, 0),
            _ => (left.0 + right.0, 0),
        };
        let (number, location) = sources.map(term).reduce(combine).unwrap_or_default();
        (encode(data_type, number, divisor), location)
    }
}

#[cfg(test)]
mod tests {
    use tutti_plan::Collective;

    use super::*;
    use crate::bench::case::Pattern;

    #[test]
    fn every_spoilt_or_misplaced_element_counts() {
        for data_type in DataType::ALL {
            let pattern = Pattern::Collective(Collective::Broadcast);
            let operation = Operation::Sum;
            let case = Case { pattern, data_type, operation, root: 0, ranks: 2, count: 3 * PERIOD };
            let values = Values { case, seed: 1, spans_hosts: false };
            let piece = &case.output(1)[0];
            let mut buffer = vec![0; case.bytes()];
            values.fill(&mut buffer, &case.input(0));
            assert_eq!(values.count_wrong(&buffer, piece), 0);

            buffer[0] ^= 1;
            buffer[case.bytes() - 1] ^= 0x80;
            assert_eq!(values.count_wrong(&buffer, piece), 2);
            buffer.rotate_left(4096 * data_type.size());
            assert!(values.count_wrong(&buffer, piece) > 2 * PERIOD);
        }
    }
}
