//! A real job of two processes, since only trying shows what a container allows.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use tutti_runtime::{Communicator, UniqueId};
use tutti_settings::Settings;

use crate::Result;

fn join(id: &UniqueId, rank: usize) -> Result<Communicator> {
    let mut settings = Settings::default();
    settings.timeout = Duration::from_secs(10);
    settings.set("transports", "shm")?;
    Ok(Communicator::join(id, rank, 2, &settings)?)
}

/// Starts the job, and returns why its ranks cannot read each other through the kernel, if they cannot.
pub fn lead() -> Result<Option<String>> {
    let id = UniqueId::generate_local(&Settings::default())?;
    let mut second = Command::new(std::env::current_exe()?);
    let mut second = second.args(["doctor", "--second-rank"]).stdin(Stdio::piped()).spawn()?;
    let told = second.stdin.take().map_or(Ok(()), |mut input| input.write_all(&id.to_bytes()));
    let joined = told.map_err(Into::into).and_then(|()| join(&id, 0));
    // It has done its part, or never will.
    second.kill().and_then(|()| second.wait())?;
    Ok(joined?.single_copy_obstacle().map(String::from))
}

pub fn follow() -> Result<()> {
    let mut id = [0; 128];
    std::io::stdin().read_exact(&mut id)?;
    join(&UniqueId::from_bytes(id)?, 1).map(drop)
}
