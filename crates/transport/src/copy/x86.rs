//! A copy loop for the x86 processors on which it beats `rep movsb`, which glibc's `memcpy` uses from 2 KiB or so.
//!
//! On Zen 3 that instruction runs ten times slower when the destination lies a few bytes past the source within a page,
//! which is the usual offset between a heap buffer and a slot. Zen 5 and Intel's Xeons have no such flaw, and there it
//! is the faster way to fill a slot. But the loop empties one faster: on Zen 5 into a large buffer, and on a Xeon into
//! a small one.

use std::arch::x86_64::{__cpuid, _MM_HINT_T1, _mm_prefetch};
use std::sync::LazyLock;

pub const LEAST_BYTES: usize = 1 << 10;
/// The prefetch distance. Prefetching lines from another core's cache makes a copy a tenth faster. For other lines it
/// only costs time.
const AHEAD: usize = 1 << 10;
const FAR_AHEAD: usize = 2 << 10;

const BLOCK: usize = 128;
const ZEN_5: u32 = 0x1a;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Processor {
    /// Another maker's, or without AVX2.
    Other,
    Intel,
    BeforeZen5,
    /// Or later.
    Zen5,
}

/// Which side of the copy is prefetched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ahead {
    Neither,
    Source,
    /// Only as far as the second-level cache, which can wait for three times as many lines at once.
    SourceFar,
    Destination,
}

#[inline(always)]
pub fn processor() -> Processor {
    static HERE: LazyLock<Processor> = LazyLock::new(|| {
        let maker = __cpuid(0).ebx.to_le_bytes();
        let version = __cpuid(1).eax;
        match (&maker, (version >> 8 & 0xf) + (version >> 20 & 0xff)) {
            _ if !is_x86_feature_detected!("avx2") => Processor::Other,
            (b"Genu", _) => Processor::Intel,
            (b"Auth", ..ZEN_5) => Processor::BeforeZen5,
            (b"Auth", _) => Processor::Zen5,
            _ => Processor::Other,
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
        Ahead::SourceFar => _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(at).cast()),
        _ => super::prefetch_to_write(to.wrapping_add(at)),
    };
    let distance = if ahead == Ahead::SourceFar { FAR_AHEAD } else { AHEAD };
    let claimed = if ahead == Ahead::Neither { 0 } else { bytes };
    (0..distance.min(claimed)).step_by(64).for_each(claim);
    block(0);
    let mut at = BLOCK - to.addr() % 64;
    while at + BLOCK < bytes {
        if at + distance + 64 < claimed {
            claim(at + distance);
            claim(at + distance + 64);
        }
        block(at);
        at += BLOCK;
    }
    block(bytes - BLOCK);
    std::arch::x86_64::_mm256_zeroupper();
}
