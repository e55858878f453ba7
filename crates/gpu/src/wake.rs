//! How the proxy thread learns that a launch is outstanding, so that it polls for as long as one is.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::thread::Thread;

#[derive(Default)]
pub struct Waker {
    pub proxy: OnceLock<Thread>,
    /// The total of the launches in all graph replays that have started.
    pub replays: AtomicU64,
}

impl Waker {
    pub fn wake(&self) {
        self.proxy.get().into_iter().for_each(Thread::unpark);
    }
}
