//! XLA maps a large output anew for each execution. Taking its page faults 4 KiB at a time costs several times as much as
//! the collective that fills it.

use std::ffi::c_void;

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Asks for huge pages under an output that is about to be written whole, unless its memory has been used before.
pub fn prepare_output(start: *mut u8, bytes: usize) {
    let first = start.addr().next_multiple_of(HUGE_PAGE_BYTES);
    let length = start.addr().saturating_add(bytes).saturating_sub(first) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    let first = start.with_addr(first).cast::<c_void>();
    let mut residence = 0;
    // SAFETY: neither call changes any contents, and the first writes one byte. The second is only advice, so a kernel
    // without huge pages may refuse it.
    unsafe {
        if length > 0 && libc::mincore(first, 1, &mut residence) == 0 && residence & 1 == 0 {
            libc::madvise(first, length, libc::MADV_HUGEPAGE);
        }
    }
}
