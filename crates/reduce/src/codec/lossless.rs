//! Lossless coding of floats. Neighbouring values have similar exponents, so each exponent is stored as its distance
//! from the greatest in its block, in a few bits. Signs and mantissas are stored as they are.
//!
//! "Exponent" here means the eight bits after the sign, whatever the type. A block of 256 elements starts with a byte
//! that gives the *width* of a distance:
//!
//! | Width | What follows |
//! |---|---|
//! | 0 | Nothing. All bits of the block are zero. |
//! | 1 to 7 | The other bytes of each element; the greatest exponent; a plane of 32 bytes for each bit of the distances; the *escapes*. |
//! | 8 | The elements as they are. |
//!
//! A distance of all ones marks an escape, whose exponent takes a byte of its own. The elements after the last whole
//! block are stored as they are.

use bytemuck::{bytes_of, bytes_of_mut, cast, pod_read_unaligned};

pub(super) const BLOCK: usize = 256;
const ZEROS: u8 = 0;
const PLAIN: u8 = 8;

/// A bit for each element of a block. Bit `row` of byte `column` is for exponent `32 * row + column`.
type Plane = [u64; PLANE_BYTES / 8];
const PLANE_BYTES: usize = BLOCK / 8;
/// The lowest bit of each byte.
const LOW_BITS: u64 = u64::MAX / 0xff;

/// The bits of a float.
///
/// A block is taken as a row of words for each byte of a word. The last row's bytes fill the places that the exponents
/// leave in the other rows. So no byte leaves its column, and the loops need no shuffles.
pub(super) trait Word {
    /// Writes a block's mantissas and signs to `others`, and returns its exponents.
    fn split(plain: &[u8], others: &mut [u8]) -> [u8; BLOCK];
    /// The reverse of [`Self::split`].
    fn join(exponents: &[u8], others: &[u8], plain: &mut [u8]);
}

macro_rules! words {
    ($($word:ty),+) => {$(
        const _: () = {
            const SIZE: usize = size_of::<$word>();
            const LAST: usize = SIZE - 1;
            const COLUMNS: usize = BLOCK / SIZE;
            /// Where the exponent is, once the sign has been moved to the lowest bit.
            const TOP: usize = 8 * LAST;
            const BELOW: $word = (1 << TOP) - 1;

            impl Word for $word {
                #[inline(always)]
                fn split(plain: &[u8], others: &mut [u8]) -> [u8; BLOCK] {
                    let plain = &plain.as_chunks().0[..BLOCK];
                    let others = &mut others.as_chunks_mut().0[..LAST * COLUMNS];
                    let word = |row: usize, column: usize| Self::from_ne_bytes(plain[row * COLUMNS + column]).rotate_left(1);
                    let mut exponents = [0; COLUMNS];
                    for (column, exponents) in exponents.iter_mut().enumerate() {
                        let last = word(LAST, column);
                        *exponents = last & !BELOW;
                        for row in (0..SIZE).take(LAST) {
                            let own = word(row, column);
                            *exponents |= own >> TOP << (8 * row);
                            others[row * COLUMNS + column] = (own & BELOW | last >> (8 * row) << TOP).to_ne_bytes();
                        }
                    }
                    cast(exponents)
                }

                #[inline(always)]
                fn join(exponents: &[u8], others: &[u8], plain: &mut [u8]) {
                    let plain = &mut plain.as_chunks_mut().0[..BLOCK];
                    let others = &others.as_chunks().0[..LAST * COLUMNS];
                    for (column, &exponents) in exponents.as_chunks().0[..COLUMNS].iter().enumerate() {
                        let exponents = Self::from_ne_bytes(exponents);
                        let mut last = exponents & !BELOW;
                        for row in (0..SIZE).take(LAST) {
                            let mixed = Self::from_ne_bytes(others[row * COLUMNS + column]);
                            last |= mixed >> TOP << (8 * row);
                            let own = mixed & BELOW | exponents >> (8 * row) << TOP;
                            plain[row * COLUMNS + column] = own.rotate_right(1).to_ne_bytes();
                        }
                        plain[LAST * COLUMNS + column] = last.rotate_right(1).to_ne_bytes();
                    }
                }
            }
        };
    )+};
}

words!(u8, u16, u32, u64);

pub(super) fn most_bytes(count: usize, element_size: usize) -> usize {
    count * element_size + count / BLOCK
}

#[inline(always)]
pub(super) fn encode<W: Word>(plain: &[u8], coded: &mut [u8]) -> usize {
    let blocks = plain.chunks_exact(BLOCK * size_of::<W>());
    let rest = blocks.remainder();
    let mut end = 0;
    for block in blocks {
        end += encode_block::<W>(block, &mut coded[end..]);
    }
    coded[end..end + rest.len()].copy_from_slice(rest);
    end + rest.len()
}

#[inline(always)]
pub(super) fn decode<W: Word>(mut coded: &[u8], plain: &mut [u8]) -> Option<()> {
    let mut blocks = plain.chunks_exact_mut(BLOCK * size_of::<W>());
    for block in &mut blocks {
        coded = decode_block::<W>(coded, block)?;
    }
    let rest = blocks.into_remainder();
    (coded.len() == rest.len()).then(|| rest.copy_from_slice(coded))
}

/// Returns how many bytes it has written.
#[inline(always)]
fn encode_block<W: Word>(plain: &[u8], coded: &mut [u8]) -> usize {
    let other_bytes = size_of::<W>() - 1;
    let exponents = W::split(plain, &mut coded[1..]);
    let greatest = exponents.iter().fold(0, |greatest, &exponent| exponent.max(greatest));
    if greatest == 0 && plain.iter().fold(0, |all, byte| all | byte) == 0 {
        coded[0] = ZEROS;
        return 1;
    }
    let mut distances = exponents;
    distances.iter_mut().for_each(|distance| *distance = greatest - *distance);
    let width = best_width(&distances);
    coded[0] = width;
    if width == PLAIN {
        coded[1..=plain.len()].copy_from_slice(plain);
        return 1 + plain.len();
    }

    coded[1 + BLOCK * other_bytes] = greatest;
    let mut end = 2 + BLOCK * other_bytes;
    let escape = (1 << width) - 1;
    distances.iter_mut().for_each(|distance| *distance = escape.min(*distance));
    let rows: [Plane; 8] = cast(distances);
    let mut escapes = [u64::MAX; _];
    for bit in 0..width {
        let mut plane: Plane = [0; _];
        for (row, words) in rows.iter().enumerate() {
            plane.iter_mut().zip(words).for_each(|(bits, word)| *bits |= (word >> bit & LOW_BITS) << row);
        }
        escapes.iter_mut().zip(plane).for_each(|(all, bits)| *all &= bits);
        coded[end..end + PLANE_BYTES].copy_from_slice(bytes_of(&plane));
        end += PLANE_BYTES;
    }
    for_each_element(escapes, |at| {
        coded[end] = exponents[at];
        end += 1;
    });
    end
}

/// The width that takes the fewest bytes.
#[inline(always)]
fn best_width(distances: &[u8; BLOCK]) -> u8 {
    let mut best = (BLOCK, PLAIN);
    for width in 1..PLAIN {
        let least_bytes = 1 + usize::from(width) * PLANE_BYTES;
        if least_bytes >= best.0 {
            break;
        }
        // One distance is zero, so a byte can count the others.
        let escape = (1 << width) - 1;
        let escapes = distances.iter().fold(0_u8, |count, &it| count.wrapping_add(u8::from(it >= escape)));
        if least_bytes + usize::from(escapes) < best.0 {
            best = (least_bytes + usize::from(escapes), width);
        }
    }
    best.1
}

/// Returns the bytes after the block.
#[inline(always)]
fn decode_block<'a, W: Word>(mut coded: &'a [u8], plain: &mut [u8]) -> Option<&'a [u8]> {
    let width = *coded.split_off_first()?;
    match width {
        ZEROS => plain.fill(0),
        PLAIN => plain.copy_from_slice(coded.split_off(..plain.len())?),
        _ if width > PLAIN => return None,
        _ => {
            let other_bytes = size_of::<W>() - 1;
            let others = coded.split_off(..BLOCK * other_bytes)?;
            let greatest = *coded.split_off_first()?;
            let mut rows: [Plane; 8] = [[0; _]; _];
            let mut escapes = [u64::MAX; _];
            for bit in 0..width {
                let plane: Plane = pod_read_unaligned(coded.split_off(..PLANE_BYTES)?);
                for (row, words) in rows.iter_mut().enumerate() {
                    words.iter_mut().zip(plane).for_each(|(word, bits)| *word |= (bits >> row & LOW_BITS) << bit);
                }
                escapes.iter_mut().zip(plane).for_each(|(all, bits)| *all &= bits);
            }
            let exponents = bytes_of_mut(&mut rows);
            exponents.iter_mut().for_each(|distance| *distance = greatest.wrapping_sub(*distance));

            let escaped = coded.split_off(..escapes.iter().map(|bits| bits.count_ones() as usize).sum())?;
            let mut taken = 0;
            for_each_element(escapes, |at| {
                exponents[at] = escaped[taken];
                taken += 1;
            });
            W::join(exponents, others, plain);
        }
    }
    Some(coded)
}

/// Visits the elements whose bits are set.
#[inline(always)]
fn for_each_element(plane: Plane, mut visit: impl FnMut(usize)) {
    for (word, bits) in plane.into_iter().enumerate() {
        let mut bits = u64::from_le(bits);
        while bits != 0 {
            let bit = bits.trailing_zeros() as usize;
            visit(bit % 8 * PLANE_BYTES + word * 8 + bit / 8);
            bits &= bits - 1;
        }
    }
}
