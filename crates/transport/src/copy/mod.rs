//! Copies and cache hints for data that crosses between cores.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::ptr::copy_nonoverlapping;

/// Copies between ranges that do not overlap.
///
/// # Safety
/// Both must be valid for `bytes` bytes.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: passed on from the caller.
    unsafe { copy_into(from, to, bytes, false) }
}

/// [`copy`], to lines that are in another core's cache if `is_cold`.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub unsafe fn copy_into(from: *const u8, to: *mut u8, bytes: usize, is_cold: bool) {
    /// Copies the first and the last `N` bytes.
    ///
    /// # Safety
    /// Both must be valid for `bytes`, which is from `N` to twice that.
    #[inline(always)]
    unsafe fn ends<const N: usize>(from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: there are at least `N` bytes.
        unsafe {
            copy_nonoverlapping(from, to, N);
            copy_nonoverlapping(from.add(bytes - N), to.add(bytes - N), N);
        }
    }
    // SAFETY: passed on from the caller.
    unsafe {
        match bytes {
            4..=8 => ends::<4>(from, to, bytes),
            9..=16 => ends::<8>(from, to, bytes),
            17..=32 => ends::<16>(from, to, bytes),
            33..=64 => ends::<32>(from, to, bytes),
            0 => {}
            #[cfg(target_arch = "x86_64")]
            x86::LEAST_BYTES.. if x86::processor() == x86::Processor::BeforeZen5 => {
                x86::copy(from, to, bytes, if is_cold { x86::Ahead::Destination } else { x86::Ahead::Neither })
            }
            _ => copy_nonoverlapping(from, to, bytes),
        }
    }
}

/// [`copy`], from lines in another core's cache to a buffer that, if `is_large`, is too large for this core's own.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub unsafe fn copy_out(from: *const u8, to: *mut u8, bytes: usize, is_large: bool) {
    #[cfg(target_arch = "x86_64")]
    if bytes >= x86::LEAST_BYTES {
        // SAFETY: passed on from the caller.
        unsafe {
            match (x86::processor(), is_large) {
                (x86::Processor::Zen5, true) => return x86::copy(from, to, bytes, x86::Ahead::Source),
                (x86::Processor::Intel, false) => return x86::copy(from, to, bytes, x86::Ahead::SourceFar),
                _ => {}
            }
        }
    }
    // SAFETY: as above.
    unsafe { copy(from, to, bytes) }
}

/// How many further fragments of `bytes` a core should read before it refills a slot that it has read.
///
/// On a Xeon an exchange is a fifth faster if about 128 KiB passes through other slots before a slot is reused. Small
/// fragments lose more than that by being spread over many slots.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn resting_slots(bytes: usize) -> usize {
    #[cfg(target_arch = "x86_64")]
    if bytes >= 16 << 10 && x86::processor() == x86::Processor::Intel {
        return ((128usize << 10) >> bytes.ilog2()).saturating_sub(1);
    }
    0
}

/// Asks for a cache line in order to write it. Any address will do.
#[inline(always)]
pub fn prefetch_to_write<T>(address: *const T) {
    // SAFETY: a prefetch neither faults nor changes memory; processors without this one ignore it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Asks for a cache line in order to read it. Any address will do.
#[inline(always)]
pub fn prefetch_to_read<T>(address: *const T) {
    // SAFETY: a prefetch neither faults nor changes memory.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn copies_exactly_the_bytes_asked_for_at_any_alignment() {
        let source: Vec<u8> = (0..3000).map(|at| (at % 251 + 1) as u8).collect();
        for (bytes, shift) in
            (0..140).chain(1000..1300).chain(2040..2200).flat_map(|bytes| [0, 1, 16, 63].map(|shift| (bytes, shift)))
        {
            let mut room = vec![0; 3000];
            let mut expected = vec![0; 3000];
            expected[shift..][..bytes].copy_from_slice(&source[3..][..bytes]);
            // SAFETY: both are longer than any offset and length above.
            unsafe { super::copy_into(source[3..].as_ptr(), room[shift..].as_mut_ptr(), bytes, bytes % 2 == 0) };
            assert!(room == expected, "{bytes} bytes at {shift}");
            #[cfg(target_arch = "x86_64")]
            if bytes >= super::x86::LEAST_BYTES && is_x86_feature_detected!("avx2") {
                use super::x86::Ahead;
                room.fill(0);
                let ahead = [Ahead::Neither, Ahead::Source, Ahead::SourceFar, Ahead::Destination][bytes % 4];
                // SAFETY: as above, and it needs only AVX2.
                unsafe { super::x86::copy(source[3..].as_ptr(), room[shift..].as_mut_ptr(), bytes, ahead) };
                assert!(room == expected, "{bytes} bytes at {shift}, by the loop");
            }
        }
    }
}
