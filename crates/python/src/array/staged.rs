//! Arrays that are not contiguous in C order. A call works on a contiguous copy, which is filled and delivered in the
//! call's turn.

use std::mem::MaybeUninit;
use std::ptr::{copy_nonoverlapping, with_exposed_provenance_mut};

use crate::element::{Element, Kind};

/// How many rows are copied together when the order of two axes changes, so that each cache line is fetched once.
const TILE: usize = 32;

/// One array, which may be one of a list.
pub struct Part {
    pub address: usize,
    /// The length of each axis, and its stride in bytes.
    pub axes: Vec<(usize, isize)>,
    /// PyTorch can leave these pending.
    pub is_conjugated: bool,
    pub is_negated: bool,
}

/// The concatenation of some arrays, each in C order.
pub struct Staged {
    parts: Vec<Part>,
    element: Element,
    /// Only its capacity is used.
    _buffer: Vec<MaybeUninit<u128>>,
    pub address: usize,
    pub count: usize,
}

/// An axis with its strides at both ends of a copy.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    from: isize,
    to: isize,
}

impl Part {
    fn count(&self) -> usize {
        self.axes.iter().fold(1, |count, &(len, _)| len.saturating_mul(count))
    }

    /// The axes of a copy out of it, without those that need no loop, and the bytes that then move as one.
    fn layout(&self, mut size: usize) -> (Vec<Axis>, usize) {
        let mut axes = Vec::<Axis>::new();
        let mut to = size as isize;
        for &(len, from) in self.axes.iter().rev().filter(|&&(len, _)| len != 1) {
            match axes.last_mut() {
                None if from == size as isize => size *= len,
                Some(inner) if from == inner.from * inner.len as isize => inner.len *= len,
                _ => axes.push(Axis { len, from, to }),
            }
            to *= len as isize;
        }
        // The last two are copied in tiles: the one that is closest in this array, and the copy's innermost.
        if let Some(closest) = (1..axes.len()).min_by_key(|&at| axes[at].from.unsigned_abs()) {
            axes.swap(1, closest);
        }
        axes.reverse();
        (axes, size)
    }

    /// Where element number `index` is.
    fn locate(&self, mut index: usize) -> *mut u8 {
        let mut place = with_exposed_provenance_mut::<u8>(self.address);
        for &(len, stride) in self.axes.iter().rev() {
            place = place.wrapping_offset((index % len) as isize * stride);
            index /= len;
        }
        place
    }
}

impl Staged {
    pub fn new(parts: Vec<Part>, element: Element) -> Result<Self, String> {
        let count = parts.iter().map(Part::count).fold(0, usize::saturating_add);
        let mut buffer = Vec::<MaybeUninit<u128>>::new();
        let reserved = buffer.try_reserve_exact(count.saturating_mul(element.size).div_ceil(size_of::<u128>()));
        reserved.map_err(|_| format!("needs a contiguous copy of {count} elements, for which there is no memory"))?;
        Ok(Self { parts, element, address: buffer.as_mut_ptr().expose_provenance(), _buffer: buffer, count })
    }

    /// Whether several elements have the same address, as in a broadcast or expanded array.
    pub fn has_shared_elements(&self) -> bool {
        self.filled().any(|(part, _)| part.axes.iter().any(|&(len, stride)| len > 1 && stride == 0))
    }

    /// The addresses of each array's first and last element.
    pub fn outer_elements(&self) -> impl Iterator<Item = usize> {
        self.filled().flat_map(|(part, _)| [0, part.count() - 1].map(|index| part.locate(index).addr()))
    }

    /// The parts that have elements, each with its place in the copy.
    fn filled(&self) -> impl Iterator<Item = (&Part, *mut u8)> {
        let mut next = with_exposed_provenance_mut::<u8>(self.address);
        self.parts.iter().filter(|part| part.count() > 0).map(move |part| {
            let end = next.wrapping_add(part.count() * self.element.size);
            (part, std::mem::replace(&mut next, end))
        })
    }

    /// Fills the copy.
    ///
    /// # Safety
    /// The arrays must be valid, and nothing else may use the copy meanwhile.
    pub unsafe fn copy_in(&self) {
        for (part, flat) in self.filled() {
            let (axes, size) = part.layout(self.element.size);
            // SAFETY: passed on from the caller; the copy has room for the part.
            unsafe {
                copy(&axes, size, with_exposed_provenance_mut(part.address), flat);
                self.flip_signs(part, flat, part.count());
            }
        }
    }

    /// Writes the first `count` elements of the copy to the arrays.
    ///
    /// # Safety
    /// As for `copy_in`, and those elements must have been written.
    pub unsafe fn copy_out(&self, mut count: usize) {
        let size = self.element.size;
        for (part, flat) in self.filled() {
            let wanted = count.min(part.count());
            count -= wanted;
            // SAFETY: passed on from the caller.
            unsafe {
                self.flip_signs(part, flat, wanted);
                if wanted < part.count() {
                    return (0..wanted).for_each(|at| copy_nonoverlapping(flat.add(at * size), part.locate(at), size));
                }
                let (mut axes, size) = part.layout(size);
                axes.iter_mut().for_each(|axis| std::mem::swap(&mut axis.from, &mut axis.to));
                copy(&axes, size, flat, with_exposed_provenance_mut(part.address));
            }
        }
    }

    /// Carries out the part's pending conjugation and negation on `count` floating-point elements at `flat`.
    ///
    /// # Safety
    /// `flat` must hold `count` elements of the part's type.
    unsafe fn flip_signs(&self, part: &Part, flat: *mut u8, count: usize) {
        let size = self.element.size;
        let lane = self.element.data_type.size();
        let sign_byte = if cfg!(target_endian = "little") { lane - 1 } else { 0 };
        let flips_imaginary = self.element.kind == Kind::Complex && part.is_negated != part.is_conjugated;
        for (start, is_flipped) in [(sign_byte, part.is_negated), (lane + sign_byte, flips_imaginary)] {
            if is_flipped {
                // SAFETY: the byte is within an element, for which the caller vouches.
                (0..count).for_each(|at| unsafe { *flat.add(at * size + start) ^= 0x80 });
            }
        }
    }
}

/// Copies `size` bytes at each point of `axes`.
///
/// # Safety
/// Both ends must be valid at all those points.
unsafe fn copy(axes: &[Axis], size: usize, from: *const u8, to: *mut u8) {
    const SINGLE: Axis = Axis { len: 1, from: 0, to: 0 };
    let (rows, columns) = match *axes {
        [] => (SINGLE, SINGLE),
        [columns] => (SINGLE, columns),
        [rows, columns] => (rows, columns),
        [outer, ref inner @ ..] => {
            // SAFETY: passed on from the caller.
            let copy_at = |at| unsafe { copy(inner, size, from.offset(at * outer.from), to.offset(at * outer.to)) };
            return (0..outer.len as isize).for_each(copy_at);
        }
    };
    // SAFETY: passed on from the caller. A size that is a constant makes each copy one instruction.
    unsafe {
        match size {
            1 => copy_tiles(rows, columns, 1, from, to),
            2 => copy_tiles(rows, columns, 2, from, to),
            4 => copy_tiles(rows, columns, 4, from, to),
            8 => copy_tiles(rows, columns, 8, from, to),
            _ => copy_tiles(rows, columns, size, from, to),
        }
    }
}

/// # Safety
/// Both sides must be valid for all rows and columns, at their strides.
#[inline(always)]
unsafe fn copy_tiles(rows: Axis, columns: Axis, size: usize, from: *const u8, to: *mut u8) {
    let tiles = |len: usize| (0..len).step_by(TILE).map(move |start| start as isize..len.min(start + TILE) as isize);
    for some_rows in tiles(rows.len) {
        for some_columns in tiles(columns.len) {
            for row in some_rows.clone() {
                for column in some_columns.clone() {
                    let read = row * rows.from + column * columns.from;
                    let written = row * rows.to + column * columns.to;
                    // SAFETY: passed on from the caller.
                    unsafe { copy_nonoverlapping(from.offset(read), to.offset(written), size) };
                }
            }
        }
    }
}
