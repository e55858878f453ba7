//! Calls the reduction kernels.

use std::mem::MaybeUninit;

use tutti_kernels::{Destination, Kernel, Source, copy_streaming};

use super::frame::Frame;

/// How much of a result is gathered in cache before it is streamed out, which ends with a fence.
const STAGE_BYTES: usize = 16 << 10;

/// Folds `count` elements by the quickest routine that fits.
///
/// # Safety
/// As for [`Kernel::fold`].
#[inline(always)]
pub unsafe fn reduce(kernel: &Kernel, sources: &[Source], destinations: &[Destination], count: usize, frame: &Frame) {
    // SAFETY: passed on from the caller.
    unsafe {
        match (sources, destinations, kernel.pair()) {
            ([a, b], [out], Some(pair)) if !(a.wide || b.wide || out.wide) => pair(out.data, a.data, b.data, count),
            _ => kernel.fold(sources, destinations, count, &frame.factors),
        }
    }
}

/// Folds `count` elements into finished results at `output`, past the cache. Leaves `sources` at their ends.
///
/// # Safety
/// As for [`Kernel::fold`].
#[inline(never)]
pub unsafe fn reduce_streaming(kernel: &Kernel, sources: &mut [Source], output: *mut u8, count: usize, frame: &Frame) {
    #[repr(align(64))]
    struct Stage(#[allow(dead_code, reason = "used through pointers")] [u8; STAGE_BYTES]);
    let mut stage = MaybeUninit::<Stage>::uninit();
    let (staged, size) = (Destination { data: stage.as_mut_ptr().cast(), wide: false }, kernel.element_size());
    for at in (0..count).step_by(STAGE_BYTES / size) {
        let len = (count - at).min(STAGE_BYTES / size);
        // SAFETY: the caller vouches for the operands, and the stage holds `len` elements.
        unsafe {
            reduce(kernel, sources, &[staged], len, frame);
            copy_streaming(output.add(at * size), staged.data, len * size);
        }
        for source in &mut *sources {
            source.data = source.data.wrapping_add(len * if source.wide { kernel.wide_size() } else { size });
        }
    }
}
