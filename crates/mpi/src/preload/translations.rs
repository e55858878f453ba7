//! Remembers how a communicator's recent calls were translated, since programs repeat a few calls many times.
//!
//! Reading a call's datatypes and counts takes as long as a short collective does. A translation holds for any buffers.
//! Only calls on predefined datatypes are kept, because the handle of a derived one may be freed and used again.

use std::ffi::c_int;

use tutti_core::Call;

use super::arguments::{Role, Width};
use crate::native::abi::Word;

const ENTRIES: usize = 16;
/// The function, and up to eight arguments.
const KEY_WORDS: usize = 9;

/// A call as the program made it, apart from its communicator.
#[derive(Clone, Copy)]
pub struct Arguments<const N: usize> {
    /// Tells the function from all others.
    pub function: Word,
    pub width: Width,
    pub values: [Word; N],
    pub roles: [Role; N],
}

/// What the rank's translations depend on besides a call's arguments.
#[derive(Clone, Copy)]
pub struct Caller {
    pub rank: usize,
    pub size: usize,
    /// `MPI_IN_PLACE`.
    pub in_place: Word,
}

struct Translation {
    key: [Word; KEY_WORDS],
    /// The entries of the arrays that are significant on this rank, as bytes.
    arrays: Vec<u8>,
    call: Call,
    /// How far the call's input and output are from the program's buffers.
    offsets: [usize; 2],
}

#[derive(Default)]
pub struct Translations([Option<Box<Translation>>; ENTRIES]);

impl<const N: usize> Arguments<N> {
    #[inline(always)]
    fn with_roles(&self) -> impl Iterator<Item = (Word, Role)> {
        (0..N).map(|at| (self.values[at], self.roles[at]))
    }

    #[inline(always)]
    pub fn given(&self, wanted: Role) -> Option<Word> {
        // The roles are constants, so this loop is compiled away.
        for at in 0..N {
            if self.roles[at] == wanted {
                return Some(self.values[at]);
            }
        }
        None
    }

    /// All that the translation depends on, but for the entries of arrays.
    #[inline(always)]
    fn key(&self, caller: Caller, handle: impl Fn(Word) -> Word) -> [Word; KEY_WORDS] {
        let mut key = [0; KEY_WORDS];
        key[0] = self.function + self.width as Word;
        for at in 0..N {
            let value = self.values[at];
            key[1 + at] = match self.roles[at] {
                Role::Count => self.width.value(value) as Word,
                Role::Root => value as c_int as Word,
                Role::Handle => handle(value),
                _ if value == 0 || value == caller.in_place => value,
                _ => 2,
            };
        }
        key
    }

    /// The buffers that the input and the output lie in.
    #[inline(always)]
    fn buffers(&self, caller: Caller) -> [Word; 2] {
        let receive = self.given(Role::Receive).unwrap_or(0);
        let send = self.given(Role::Send).unwrap_or(receive);
        [if send == caller.in_place { receive } else { send }, if receive == caller.in_place { send } else { receive }]
    }

    /// # Safety
    /// These must be the arguments of a call that is being made, or has just succeeded, with no null array.
    #[inline(always)]
    unsafe fn arrays(&self, caller: Caller) -> impl Iterator<Item = &[u8]> {
        let is_root = self.given(Role::Root).is_some_and(|root| root as c_int as usize == caller.rank);
        let is_in_place = self.given(Role::Send) == Some(caller.in_place);
        let bytes = caller.size * if self.width == Width::Int { size_of::<c_int>() } else { size_of::<isize>() };
        let significant = self.with_roles().filter(move |&(value, role)| match role {
            Role::Array | Role::LocalArray => value != 0,
            Role::SendArray => value != 0 && !is_in_place,
            Role::RootArray => value != 0 && is_root,
            _ => false,
        });
        // SAFETY: a significant array has an entry for each rank.
        significant.map(move |(array, _)| unsafe { std::slice::from_raw_parts(array as *const u8, bytes) })
    }
}

#[inline(always)]
fn slot(key: &[Word; KEY_WORDS]) -> usize {
    let folded = key.iter().fold(0_usize, |folded, &word| folded.rotate_left(7) ^ word);
    folded.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - ENTRIES.ilog2())
}

impl Translations {
    /// The call that such arguments were translated to before, on this call's buffers.
    ///
    /// # Safety
    /// These must be the arguments of a call that is being made.
    #[inline(always)]
    pub unsafe fn find<const N: usize>(
        &mut self,
        arguments: Arguments<N>,
        caller: Caller,
        handle: impl Fn(Word) -> Word,
    ) -> Option<&Call> {
        let key = arguments.key(caller, handle);
        let known = self.0[slot(&key)].as_deref_mut()?;
        if known.key.iter().zip(key).take(1 + N).any(|(&known, word)| known != word) {
            return None;
        }
        // SAFETY: passed on from the caller.
        unsafe { arguments.arrays(caller) }.try_fold(&known.arrays[..], |rest, array| rest.strip_prefix(array))?;
        let [input, output] = arguments.buffers(caller);
        known.call.input = input.wrapping_add(known.offsets[0]) as *const u8;
        known.call.output = output.wrapping_add(known.offsets[1]) as *mut u8;
        Some(&known.call)
    }

    /// Keeps `call` as the translation of `arguments`.
    ///
    /// # Safety
    /// These must be the arguments of a call that has just succeeded.
    #[inline(always)]
    pub unsafe fn keep<const N: usize>(
        &mut self,
        arguments: Arguments<N>,
        caller: Caller,
        handle: impl Fn(Word) -> Word,
        call: Call,
    ) {
        let key = arguments.key(caller, handle);
        let [input, output] = arguments.buffers(caller);
        let offsets = [call.input.addr().wrapping_sub(input), call.output.addr().wrapping_sub(output)];
        let entry = &mut self.0[slot(&key)];
        let mut arrays = entry.as_mut().map(|old| std::mem::take(&mut old.arrays)).unwrap_or_default();
        arrays.clear();
        // SAFETY: passed on from the caller.
        unsafe { arguments.arrays(caller) }.for_each(|array| arrays.extend_from_slice(array));
        let translation = Translation { key, arrays, call, offsets };
        match entry {
            Some(old) => **old = translation,
            None => *entry = Some(Box::new(translation)),
        }
    }
}
