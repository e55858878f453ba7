//! A test mode that makes any provider as demanding as the most demanding hardware.
//!
//! The provider is told that memory is registered and that it chooses the keys. On top of it, this checks every
//! descriptor, writes all over every context, lowers the size limits, says "try again" at random and then until the
//! next poll, gives completions late and out of order, and registers nothing while `ulimit -l` is zero.

use std::collections::HashMap;
use std::ffi::c_int;
use std::io;
use std::ops::Range;

use crate::abi::{FI_CONTEXT2, FI_MR_ALLOCATED, FI_MR_LOCAL, FI_MR_PROV_KEY, FI_MR_VIRT_ADDR, Info, Scratch};
use crate::library::local;
use crate::operation::{Buffer, Completion, Region};

pub const MR_MODE: c_int = FI_MR_LOCAL | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED;
pub const MESSAGE_BYTES: usize = 40_000;
pub const INJECT_BYTES: usize = 80;

pub struct Strict {
    /// The addresses of each region, and what may be done with them.
    regions: HashMap<Region, (Range<usize>, u64)>,
    /// Whether the provider leaves contexts alone, so that they can be used here.
    owns_contexts: bool,
    late: Vec<Completion>,
    is_refusing: bool,
    dice: u64,
}

fn broken(rule: &str) -> io::Error {
    local(format!("a rule of `ofi_strict` was broken: {rule}"))
}

/// The status that hardware would give a registration now, as far as `ulimit -l` allows none at all.
pub fn pinning() -> c_int {
    let mut limit = libc::rlimit { rlim_cur: 1, rlim_max: 1 };
    // SAFETY: it writes one limit.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    if limit.rlim_cur == 0 { -libc::ENOMEM } else { 0 }
}

impl Strict {
    /// Makes the mode bits in `info` stricter, before its domain is opened. If the provider `is_layered`, `mr_mode` is
    /// left alone: with it changed, rxm 1.17 over tcp reads every buffer from the start of its region.
    ///
    /// # Safety
    /// `info` must have its domain's attributes.
    pub unsafe fn impose(info: &mut Info, is_layered: bool) -> Self {
        let owns_contexts = info.mode == 0;
        info.mode |= FI_CONTEXT2;
        if !is_layered {
            // SAFETY: passed on from the caller.
            unsafe { (*info.domain_attr).mr_mode |= MR_MODE };
        }
        Self { regions: HashMap::new(), owns_contexts, late: Vec::new(), is_refusing: false, dice: 1 }
    }

    fn roll(&mut self, sides: usize) -> usize {
        self.dice = self.dice.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (self.dice >> 33) as usize % sides
    }

    /// Whether to say "try again".
    pub fn refuses(&mut self) -> bool {
        self.is_refusing = self.is_refusing || self.roll(8) == 0;
        self.is_refusing
    }

    pub fn registered(&mut self, region: Region, addresses: Range<usize>, access: u64) {
        self.regions.insert(region, (addresses, access));
    }

    pub fn released(&mut self, region: Region) {
        self.regions.remove(&region);
    }

    /// Checks an operation that needs `access` to `buffer`.
    pub fn admit(&self, buffer: Buffer, access: u64) -> io::Result<()> {
        let start = buffer.data.addr();
        let end = buffer.data.addr() + buffer.len;
        match self.regions.get(&buffer.region) {
            Some((addresses, allowed)) if addresses.start <= start && end <= addresses.end && allowed & access != 0 => {
                if buffer.len <= MESSAGE_BYTES {
                    Ok(())
                } else {
                    Err(broken("a message is too long"))
                }
            }
            _ => Err(broken("a buffer is not registered")),
        }
    }

    /// Fills a context that has been lent, with words that show whether it has moved or been written to.
    pub fn occupy(&self, scratch: &mut Scratch, region: Region) {
        if self.owns_contexts {
            scratch.internal = [(&raw const *scratch).addr(); 8];
            scratch.internal[0] = region.0;
        }
    }

    /// Checks the context of an operation that has completed, and overwrites it with garbage.
    pub fn vacate(&self, scratch: &mut Scratch) -> io::Result<()> {
        if !self.owns_contexts {
            return Ok(());
        }
        let [region, rest @ ..] = std::mem::replace(&mut scratch.internal, [usize::MAX; 8]);
        if rest != [(&raw const *scratch).addr(); 7] {
            return Err(broken("a context was used before its operation had completed"));
        }
        self.regions.get(&Region(region)).map(drop).ok_or_else(|| broken("a region was released while in use"))
    }

    /// For a poll: takes the completions from `first` on, and gives back some of all that it holds, in any order.
    pub fn shuffle(&mut self, completions: &mut Vec<Completion>, first: usize) {
        self.is_refusing = false;
        self.late.extend(completions.drain(first..));
        while !self.late.is_empty() && self.roll(4) != 0 {
            let at = self.roll(self.late.len());
            completions.push(self.late.swap_remove(at));
        }
    }

    pub fn holds_completions(&self) -> bool {
        !self.late.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_broken_rule_is_named() {
        let mut strict =
            Strict { regions: HashMap::new(), owns_contexts: true, late: Vec::new(), is_refusing: false, dice: 1 };
        let region = Region(7);
        let (reading, writing) = (1, 2);
        strict.registered(region, 1000..100_000, reading);
        let buffer = |at, len| Buffer { data: std::ptr::without_provenance_mut(at), len, region };
        let rule = |outcome: io::Result<()>| outcome.unwrap_err().to_string();
        assert!(strict.admit(buffer(1000, MESSAGE_BYTES), reading).is_ok());
        assert!(rule(strict.admit(buffer(1000, MESSAGE_BYTES + 1), reading)).ends_with("too long"));
        for (at, access) in [(999, reading), (99_993, reading), (1000, writing)] {
            assert!(rule(strict.admit(buffer(at, 8), access)).ends_with("not registered"));
        }

        let mut contexts = [const { Scratch { internal: [0; 8] } }; 4];
        contexts.iter_mut().for_each(|context| strict.occupy(context, region));
        assert!(strict.vacate(&mut contexts[0]).is_ok());
        contexts.swap(1, 2);
        assert!(rule(strict.vacate(&mut contexts[1])).contains("context"));
        strict.released(region);
        assert!(rule(strict.vacate(&mut contexts[3])).ends_with("released while in use"));
    }
}
