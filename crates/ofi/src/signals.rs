//! Keeps libfabric away from the program's signals.

use std::ptr::{null, null_mut};

/// Runs `body`, and puts back every signal handler that it replaces. Threads that it starts take no signal.
///
/// Loading Debian's build replaces six handlers, and the first endpoint of the `shm` provider four. Two threads must
/// not be in here at once, or one would put back what the other's body had installed.
pub fn preserving<T>(body: impl FnOnce() -> T) -> T {
    let handler = |signal| {
        // SAFETY: all zeros is a valid action, and the call only writes it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, null(), &mut action);
            action
        }
    };
    let before = Vec::from_iter((1..32).map(|signal| (signal, handler(signal))));
    // SAFETY: all zeros is a valid set, and the calls change only this thread's mask.
    let mask = unsafe {
        let (mut all, mut mask) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut mask);
        mask
    };
    let value = body();
    for (signal, action) in before.iter().filter(|(signal, old)| handler(*signal).sa_sigaction != old.sa_sigaction) {
        // SAFETY: the process had this action a moment ago.
        unsafe { libc::sigaction(*signal, action, null_mut()) };
    }
    // SAFETY: as for the first change of the mask.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &mask, null_mut()) };
    value
}
