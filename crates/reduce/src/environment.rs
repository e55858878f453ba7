//! The thread's floating-point mode, which a program or a library that it loads may have changed.
//!
//! PyTorch's `set_flush_denormal` and anything linked with `-ffast-math` make the processor take subnormals for zero.

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Value = u32;
    /// MXCSR with all exceptions masked, rounding to nearest and no flushing.
    pub const DEFAULT: u32 = 0x1f80;
    /// All but the flags that record exceptions.
    pub const MODE: u32 = !0x3f;

    #[inline(always)]
    pub fn read() -> u32 {
        let mut value = 0;
        // SAFETY: it writes the four bytes of `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value
    }

    /// # Safety
    /// The value must be one that was read from the register, or such a value with its mode cleared.
    pub unsafe fn write(value: u32) {
        // SAFETY: the caller vouches for the value.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Value = u64;
    /// FPCR with no traps, rounding to nearest and no flushing.
    pub const DEFAULT: u64 = 0;
    pub const MODE: u64 = !0;

    #[inline(always)]
    pub fn read() -> u64 {
        let value;
        // SAFETY: it only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value
    }

    /// # Safety
    /// The value must be one that was read from the register, or such a value with its mode cleared.
    pub unsafe fn write(value: u64) {
        // SAFETY: the caller vouches for the value.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack)) };
    }
}

/// Elsewhere the mode is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Value = u32;
    pub const DEFAULT: Value = 0;
    pub const MODE: Value = 0;

    pub fn read() -> Value {
        DEFAULT
    }

    /// # Safety
    /// The value must be one that was read from the register, or such a value with its mode cleared.
    pub unsafe fn write(_: Value) {}
}

/// Keeps the thread in the default mode, and gives it its own back when dropped.
///
/// Arithmetic meanwhile must go from memory to memory, so that the compiler cannot move it past the changes.
pub struct DefaultFloatMode {
    /// The thread's own, if that is another.
    own: Option<register::Value>,
    /// The mode belongs to one thread.
    thread: std::marker::PhantomData<*const ()>,
}

impl DefaultFloatMode {
    /// Changes the mode, unless it is the default already.
    #[inline(always)]
    pub fn enter() -> Self {
        let own = Some(register::read()).filter(|own| own & register::MODE != register::DEFAULT);
        if own.is_some() {
            // SAFETY: this is the mode that Rust assumes.
            unsafe { register::write(register::DEFAULT) };
        }
        Self { own, thread: std::marker::PhantomData }
    }
}

impl Drop for DefaultFloatMode {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(own) = self.own {
            // SAFETY: the thread came with this one.
            unsafe { register::write(own) };
        }
    }
}
