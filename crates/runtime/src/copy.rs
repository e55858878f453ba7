//! Copies and cache hints for data that crosses between cores.

use std::ptr::copy_nonoverlapping;

/// Copies between memory that is apart.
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
            amd::LEAST_BYTES.. if amd::generation() == amd::Generation::BeforeZen5 => {
                amd::copy(from, to, bytes, if is_cold { amd::Ahead::Destination } else { amd::Ahead::Neither })
            }
            _ => copy_nonoverlapping(from, to, bytes),
        }
    }
}

/// [`copy`], from lines in another core's cache to a buffer too large for this core's own.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub unsafe fn copy_out(from: *const u8, to: *mut u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    if bytes >= amd::LEAST_BYTES && amd::generation() == amd::Generation::Zen5 {
        // SAFETY: passed on from the caller.
        return unsafe { amd::copy(from, to, bytes, amd::Ahead::Source) };
    }
    // SAFETY: as above.
    unsafe { copy(from, to, bytes) }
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

/// From 2 KiB or so glibc's `memcpy` uses `rep movsb`, which on Zen 3 runs ten times slower when the destination lies
/// a few bytes past the source within a page. That is just how a heap buffer lies to a slot.
///
/// Zen 5 has no such flaw, and there `rep movsb` fills a slot twice as fast as this loop. But the loop empties one
/// faster, into a large buffer.
#[cfg(target_arch = "x86_64")]
mod amd {
    use std::arch::x86_64::__cpuid;
    use std::sync::LazyLock;

    pub const LEAST_BYTES: usize = 1 << 10;
    /// How far ahead cold lines are claimed, which makes a copy a tenth faster. For others it only costs.
    const AHEAD: usize = 1 << 10;

    const BLOCK: usize = 128;
    const ZEN_5: u32 = 0x1a;

    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Generation {
        /// Another maker's, or without AVX2.
        None,
        BeforeZen5,
        /// Or later.
        Zen5,
    }

    /// Whose lines are asked for ahead of the copy.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Ahead {
        Neither,
        Source,
        Destination,
    }

    #[inline(always)]
    pub fn generation() -> Generation {
        static HERE: LazyLock<Generation> = LazyLock::new(|| {
            let version = __cpuid(1).eax;
            match (version >> 8 & 0xf) + (version >> 20 & 0xff) {
                _ if __cpuid(0).ebx.to_le_bytes() != *b"Auth" || !is_x86_feature_detected!("avx2") => Generation::None,
                ..ZEN_5 => Generation::BeforeZen5,
                _ => Generation::Zen5,
            }
        });
        *HERE
    }

    /// # Safety
    /// As for [`super::copy`], with at least `LEAST_BYTES`, and only with AVX2.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, ahead: Ahead) {
        // In assembly, which keeps the stores ascending and may carry a struct's padding.
        // SAFETY: every `at` below leaves a whole block inside both.
        let block = |at: usize| unsafe {
            std::arch::asm!(
                "vmovups ymm0, [{from}]",
                "vmovups ymm1, [{from} + 32]",
                "vmovups ymm2, [{from} + 64]",
                "vmovups ymm3, [{from} + 96]",
                "vmovups [{to}], ymm0",
                "vmovups [{to} + 32], ymm1",
                "vmovups [{to} + 64], ymm2",
                "vmovups [{to} + 96], ymm3",
                from = in(reg) from.add(at), to = in(reg) to.add(at),
                out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _,
                options(nostack, preserves_flags),
            );
        };
        let claim = |at: usize| match ahead {
            Ahead::Source => super::prefetch_to_read(from.wrapping_add(at)),
            _ => super::prefetch_to_write(to.wrapping_add(at)),
        };
        let claimed = if ahead == Ahead::Neither { 0 } else { bytes };
        (0..AHEAD.min(claimed)).step_by(64).for_each(claim);
        block(0);
        let mut at = BLOCK - to.addr() % 64;
        while at + BLOCK < bytes {
            if at + AHEAD + 64 < claimed {
                claim(at + AHEAD);
                claim(at + AHEAD + 64);
            }
            block(at);
            at += BLOCK;
        }
        block(bytes - BLOCK);
        std::arch::x86_64::_mm256_zeroupper();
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
            let (mut room, mut expected) = (vec![0; 3000], vec![0; 3000]);
            expected[shift..][..bytes].copy_from_slice(&source[3..][..bytes]);
            // SAFETY: both are longer than any offset and length above.
            unsafe { super::copy_into(source[3..].as_ptr(), room[shift..].as_mut_ptr(), bytes, bytes % 2 == 0) };
            assert!(room == expected, "{bytes} bytes at {shift}");
            #[cfg(target_arch = "x86_64")]
            if bytes >= super::amd::LEAST_BYTES && is_x86_feature_detected!("avx2") {
                use super::amd::Ahead;
                room.fill(0);
                let ahead = [Ahead::Neither, Ahead::Source, Ahead::Destination][bytes % 3];
                // SAFETY: as above, and it needs only AVX2.
                unsafe { super::amd::copy(source[3..].as_ptr(), room[shift..].as_mut_ptr(), bytes, ahead) };
                assert!(room == expected, "{bytes} bytes at {shift}, by the loop");
            }
        }
    }
}
