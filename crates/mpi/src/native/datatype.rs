//! What Tutti must know of a datatype.

use std::ffi::c_int;

use super::abi::Word;
use super::{Code, Mpi, call};
use crate::element::Element;

#[derive(Clone, Copy)]
pub struct Datatype {
    pub handle: Word,
    /// The bytes of data in one element.
    pub size: usize,
    /// The distance from one element to the next.
    pub extent: isize,
    /// Where an element's first byte is.
    pub true_lower_bound: isize,
    /// An array of it is its data, in order and without gaps.
    pub is_dense: bool,
    /// What it holds, if it is predefined and Tutti knows it.
    pub element: Option<Element>,
}

impl Mpi {
    /// The datatype that an argument names; nothing for `MPI_DATATYPE_NULL`.
    #[inline]
    pub fn datatype(&self, argument: Word) -> Result<Option<Datatype>, Code> {
        let handle = self.abi.handle(argument);
        match self.predefined.get(&handle).and_then(|(_, known)| known.get()) {
            Some(&known) => Ok(Some(known)),
            None => self.describe(handle),
        }
    }

    #[inline(never)]
    fn describe(&self, handle: Word) -> Result<Option<Datatype>, Code> {
        if handle == self.datatype_null || handle == 0 {
            return Ok(None);
        }
        let [mut size, mut extent, mut true_lower_bound, mut unused] = [0; 4];
        // SAFETY: each writes one or two counts, and the MPI checks the handle.
        unsafe {
            call!(self, Type_size_x(handle, &mut size))?;
            call!(self, Type_get_extent_x(handle, &mut unused, &mut extent))?;
            call!(self, Type_get_true_extent_x(handle, &mut true_lower_bound, &mut unused))?;
        }
        let predefined = self.predefined.get(&handle);
        let datatype = Datatype {
            handle,
            size: size as usize,
            extent: extent as isize,
            true_lower_bound: true_lower_bound as isize,
            is_dense: size == extent && true_lower_bound == 0 && self.is_array_of_predefined(handle)?,
            // An MPI may have been built for Fortran types of other sizes.
            element: predefined.map(|&(element, _)| element).filter(|element| element.size() == size as usize),
        };
        Ok(Some(predefined.map_or(datatype, |(_, known)| *known.get_or_init(|| datatype))))
    }

    /// How a type was made: 0 if it is predefined, 1 by `MPI_Type_dup`, and 2 by `MPI_Type_contiguous`.
    fn constructor(&self, handle: Word) -> Result<Option<c_int>, Code> {
        let mut combiner = 0;
        let mut large_counts = 0;
        // SAFETY: each writes the numbers that it is given room for.
        unsafe {
            match self.functions.Type_get_envelope_c {
                Some(envelope) => match envelope(handle, &mut 0, &mut 0, &mut large_counts, &mut 0, &mut combiner) {
                    0 => {}
                    code => return Err(Code(code)),
                },
                None => call!(self, Type_get_envelope(handle, &mut 0, &mut 0, &mut 0, &mut combiner))?,
            }
        }
        Ok(Some(combiner - self.abi.combiner_named()).filter(|it| (0..=2).contains(it) && large_counts == 0))
    }

    /// Other types may fill their extent too, but in another order.
    fn is_array_of_predefined(&self, handle: Word) -> Result<bool, Code> {
        let integers = match self.constructor(handle)? {
            None => return Ok(false),
            Some(0) => return Ok(true),
            Some(constructor) => constructor - 1,
        };
        let mut inner = 0;
        // SAFETY: these constructors have one datatype, and that many integers.
        unsafe { call!(self, Type_get_contents(handle, integers, 0, 1, &mut 0, &mut 0, &mut inner)) }?;
        let is_array = self.is_array_of_predefined(inner)?;
        if self.constructor(inner)? != Some(0) {
            // SAFETY: a derived type from `MPI_Type_get_contents` is the caller's to free.
            unsafe { call!(self, Type_free(&mut inner)) }?;
        }
        Ok(is_array)
    }
}
