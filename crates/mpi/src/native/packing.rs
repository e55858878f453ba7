//! Has the MPI copy between a program's elements and plain bytes in host memory.

use std::ffi::c_int;
use std::sync::Mutex;

use tutti_cuda::MemoryKind;
use tutti_sys::thread::unpoisoned;

use super::abi::{Abi, Word};
use super::{Code, Datatype, Mpi, call};

/// The most bytes that one call copies, unless a single element has more.
const STEP: usize = 1 << 30;

/// A buffer as MPI describes it.
#[derive(Clone, Copy)]
pub struct Elements {
    pub start: *mut u8,
    pub count: usize,
    pub datatype: Datatype,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Pack,
    Unpack,
}

impl Elements {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count.saturating_mul(self.datatype.size)
    }

    /// `count` elements, from the one with this `index` on.
    #[inline]
    pub fn slice(self, index: isize, count: usize) -> Self {
        Self { start: self.start.wrapping_offset(index.wrapping_mul(self.datatype.extent)), count, ..self }
    }

    #[inline]
    fn is_on_gpu(&self) -> bool {
        let first = self.start.wrapping_offset(self.datatype.true_lower_bound);
        !matches!(MemoryKind::of(first), Ok(MemoryKind::Pageable | MemoryKind::Pinned))
    }

    /// Whether Tutti can use the bytes where they lie.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.bytes() == 0 || (self.datatype.is_dense && !self.is_on_gpu())
    }
}

impl Mpi {
    /// Copies `elements` to the bytes at `packed`, or back.
    ///
    /// # Safety
    /// Both must be valid for that.
    pub unsafe fn copy(&self, direction: Direction, elements: Elements, packed: *mut u8) -> Result<(), Code> {
        let size = elements.datatype.size;
        if elements.bytes() == 0 {
            return Ok(());
        }
        if elements.is_plain() {
            let (from, to) =
                if direction == Direction::Pack { (elements.start, packed) } else { (packed, elements.start) };
            // SAFETY: passed on from the caller.
            unsafe { std::ptr::copy_nonoverlapping(from, to, elements.bytes()) };
            return Ok(());
        }
        // `MPI_Pack` counts bytes in an `int`, may not know GPUs, and in MPICH refuses `MPI_BOTTOM`.
        let needs_message = size > STEP || elements.is_on_gpu() || elements.start.is_null();
        let step = (STEP / size).max(1);
        (0..elements.count).step_by(step).try_for_each(|first| {
            let some = elements.slice(first as isize, step.min(elements.count - first));
            let packed = packed.wrapping_add(first * size);
            let (count, bytes, datatype) = (some.count as c_int, some.bytes() as c_int, some.datatype.handle);
            // SAFETY: these are parts of the caller's buffers.
            unsafe {
                match direction {
                    _ if needs_message => self.copy_by_message(direction, some, packed),
                    Direction::Pack => {
                        call!(self, Pack(some.start, count, datatype, packed, bytes, &mut 0, self.comm_self))
                    }
                    Direction::Unpack => {
                        call!(self, Unpack(packed, bytes, &mut 0, some.start, count, datatype, self.comm_self))
                    }
                }
            }
        })
    }

    /// # Safety
    /// As for [`Self::copy`].
    unsafe fn copy_by_message(&self, direction: Direction, elements: Elements, packed: *mut u8) -> Result<(), Code> {
        /// A communicator of this rank alone, on which no receive of the program's can match.
        static ALONE: Mutex<Word> = Mutex::new(0);
        let mut alone = unpoisoned(ALONE.lock());
        let mut all_bytes = self.type_of_bytes(elements.bytes())?;
        let sides = [(elements.start, elements.count as c_int, elements.datatype.handle), (packed, 1, all_bytes)];
        let [from, to] = if direction == Direction::Pack { sides } else { [sides[1], sides[0]] };
        let status = self.abi.status_ignore();
        // SAFETY: passed on from the caller.
        unsafe {
            if *alone == 0 {
                call!(self, Comm_split(self.comm_self, 0, 0, &mut *alone))?;
            }
            call!(self, Sendrecv(from.0, from.1, from.2, 0, 0, to.0, to.1, to.2, 0, 0, *alone, status))?;
            call!(self, Type_free(&mut all_bytes))
        }
    }

    /// A new datatype of that many bytes, which may be more than an `int` counts.
    fn type_of_bytes(&self, bytes: usize) -> Result<Word, Code> {
        let (mut step, mut whole) = (0, 0);
        // SAFETY: it writes one handle.
        unsafe { call!(self, Type_contiguous(STEP as c_int, self.byte, &mut step)) }?;
        let counts = [bytes / STEP, bytes % STEP].map(|count| count as c_int);
        let displacements = [0, (bytes - bytes % STEP) as isize];
        let wide = [step, self.byte];
        let narrow = wide.map(|handle| handle as u32);
        let types = if self.abi == Abi::Mpich { narrow.as_ptr().cast() } else { wide.as_ptr().cast() };
        // SAFETY: each array has two entries, and both new types are this function's.
        unsafe {
            call!(self, Type_create_struct(2, counts.as_ptr(), displacements.as_ptr(), types, &mut whole))?;
            call!(self, Type_free(&mut step))?;
            call!(self, Type_commit(&mut whole))?;
        }
        Ok(whole)
    }
}
