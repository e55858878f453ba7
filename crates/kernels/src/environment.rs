//! The thread's floating-point mode, which a program or a library that it loads may have changed.
//!
//! PyTorch's `set_flush_denormal` and anything linked with `-ffast-math` make the processor take subnormals for zero.

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// MXCSR with all exceptions masked, rounding to nearest and no flushing.
    pub const DEFAULT: u32 = 0x1f80;
    /// All but the flags that record exceptions.
    pub const MODE: u32 = !0x3f;

    pub fn read() -> u32 {
        let mut value = 0;
        // SAFETY: it writes the four bytes of `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value
    }

    pub unsafe fn write(value: u32) {
        // SAFETY: the caller vouches for the value.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// FPCR with no traps, rounding to nearest and no flushing.
    pub const DEFAULT: u64 = 0;
    pub const MODE: u64 = !0;

    pub fn read() -> u64 {
        let value;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value
    }

    pub unsafe fn write(value: u64) {
        // SAFETY: the caller vouches for the value.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack)) };
    }
}

/// Runs `work` in the default mode, and then gives the thread its own back.
///
/// `work` must do its arithmetic from memory to memory, so that the compiler cannot move it past the changes.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(never)]
pub(crate) fn in_default_mode(work: impl FnOnce()) {
    let own = register::read();
    if own & register::MODE == register::DEFAULT {
        return work();
    }
    // SAFETY: this is the mode that Rust assumes.
    unsafe { register::write(register::DEFAULT) };
    work();
    // SAFETY: the thread came with this one.
    unsafe { register::write(own) };
}

/// Elsewhere the mode is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) fn in_default_mode(work: impl FnOnce()) {
    work();
}
