//! The public API on the real runtime, with threads as ranks.

mod arguments;
mod collectives;
mod flight;
mod gpu;
mod topology;

use tutti_ccl::{Communicator, Result, Settings};

fn settings() -> Settings {
    let mut settings = Settings::default();
    settings.set("timeout", 60).unwrap().set("interfaces", "lo").unwrap();
    settings
}

fn job(size: usize, rank: impl Fn(&Communicator) -> Result<()> + Sync) {
    assert_eq!(tutti_ccl::threads(size, &settings(), rank).unwrap().len(), size);
}
