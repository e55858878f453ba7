//! A communicator's name, and its stragglers.

use std::time::Duration;

use tutti_sys::error::{Error, Result};

use super::Communicator;
use crate::stragglers::{Delays, Straggler};
use crate::survey;

const MOST_NAME_BYTES: usize = 1000;

impl Communicator {
    /// Names the communicator in errors, metrics and `tutti status`.
    pub fn set_name(&self, name: &str) -> Result<()> {
        if !(1..=MOST_NAME_BYTES).contains(&name.len()) {
            let bytes = name.len();
            return Err(Error::argument(format!("name has {bytes} bytes, but must have 1 to {MOST_NAME_BYTES}")));
        }
        self.state.check_ours()?;
        self.state.group.as_ref().map_or(Ok(()), |group| group.set_name(name))
    }

    /// The ranks, by how long they have kept others waiting. No other rank has to call it. A rank whose host does not
    /// answer is left out.
    pub fn stragglers(&self) -> Result<Vec<Straggler>> {
        self.state.check_ours()?;
        match &self.state.group {
            Some(group) if group.shm.own().is_out() => Err(Error::closed()),
            Some(group) => Ok(survey::stragglers(group)),
            None => {
                let mut alone = Delays::default();
                alone.add(0, Duration::ZERO, &[]);
                Ok(alone.ranking())
            }
        }
    }
}
