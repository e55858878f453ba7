//! Copying past the cache.

const LINE: usize = 64;

/// Copies with non-temporal stores where the processor has them, which saves reading the destination into the cache.
/// It ends with the fence that those need, so a later release store publishes the copy like any other.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`]. Any alignment and length will do.
pub unsafe fn copy_streaming(to: *mut u8, from: *const u8, bytes: usize) {
    // Only whole lines stream: a partly written one would have to be merged in memory.
    let head = (to.addr().wrapping_neg() % LINE).min(bytes);
    let tail = bytes - (bytes - head) % LINE;
    // SAFETY: the three parts divide the caller's range, and the middle one is whole lines of the destination.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        stream_lines(to.add(head), from.add(head), tail - head);
        to.add(tail).copy_from_nonoverlapping(from.add(tail), bytes - tail);
    }
}

/// [`stream_lines`] with half as many stores, which is a tenth faster from memory to memory on an EPYC.
///
/// # Safety
/// As for [`stream_lines`], and `bytes` must not be zero.
#[cfg(all(target_arch = "x86_64", not(miri)))]
#[target_feature(enable = "avx")]
unsafe fn stream_lines_avx(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the loop runs over the caller's lines only. `clobber_abi` covers the registers that `vzeroupper` clears.
    unsafe {
        std::arch::asm!(
            ".p2align 6",
            "2:",
            "vmovups ymm0, [rsi]",
            "vmovups ymm1, [rsi + 32]",
            "vmovntps [rdi], ymm0",
            "vmovntps [rdi + 32], ymm1",
            "add rsi, 64",
            "add rdi, 64",
            "sub rcx, 64",
            "jnz 2b",
            "sfence",
            "vzeroupper",
            inout("rdi") to => _, inout("rsi") from => _, inout("rcx") bytes => _,
            clobber_abi("C"),
            options(nostack),
        );
    }
}

/// Copies whole lines to an aligned destination. The copy is in assembly because the bytes may be uninitialised
/// padding, which a vector value must not hold.
///
/// # Safety
/// Both must be valid for `bytes`, and `to` and `bytes` multiples of a cache line.
unsafe fn stream_lines(to: *mut u8, from: *const u8, bytes: usize) {
    if bytes == 0 {
        return;
    }
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    if is_x86_feature_detected!("avx") {
        // SAFETY: passed on from the caller, and the processor has AVX.
        return unsafe { stream_lines_avx(to, from, bytes) };
    }
    // SAFETY: each loop runs over the caller's lines only, with instructions that its whole architecture has.
    unsafe {
        std::cfg_select! {
            all(target_arch = "x86_64", not(miri)) => std::arch::asm!(
                ".p2align 6",
                "2:",
                "movups {a}, [{from}]",
                "movups {b}, [{from} + 16]",
                "movups {c}, [{from} + 32]",
                "movups {d}, [{from} + 48]",
                "movntps [{to}], {a}",
                "movntps [{to} + 16], {b}",
                "movntps [{to} + 32], {c}",
                "movntps [{to} + 48], {d}",
                "add {from}, 64",
                "add {to}, 64",
                "sub {bytes}, 64",
                "jnz 2b",
                "sfence",
                to = inout(reg) to => _, from = inout(reg) from => _, bytes = inout(reg) bytes => _,
                a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
                options(nostack),
            ),
            all(target_arch = "aarch64", not(miri)) => std::arch::asm!(
                "2:",
                "ldp {a:q}, {b:q}, [{from}], #32",
                "ldp {c:q}, {d:q}, [{from}], #32",
                "stnp {a:q}, {b:q}, [{to}]",
                "stnp {c:q}, {d:q}, [{to}, #32]",
                "add {to}, {to}, #64",
                "subs {bytes}, {bytes}, #64",
                "b.ne 2b",
                "dmb ishst",
                to = inout(reg) to => _, from = inout(reg) from => _, bytes = inout(reg) bytes => _,
                a = out(vreg) _, b = out(vreg) _, c = out(vreg) _, d = out(vreg) _,
                options(nostack),
            ),
            _ => to.copy_from_nonoverlapping(from, bytes),
        }
    }
}
