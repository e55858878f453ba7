//! Makes a communicator from another: split, shrink, recover and grow. The new one has no GPU yet.

use super::Communicator;
use crate::{Error, ErrorKind, Result, UniqueId, invalid};

impl Communicator {
    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by rank.
    /// All ranks must call it; those without a colour get nothing.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        Ok(self.host().split(color, key)?.map(Self::new))
    }

    /// Makes a communicator of all ranks but the `excluded`, in the same order. All those ranks call it with the same
    /// list, and no others. This communicator may have failed, and stays as it is.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        self.host().shrink(excluded).map(Self::new)
    }

    /// Gives this communicator up, and makes one of the ranks that do the same, in the same order. Also returns each
    /// one's rank here.
    pub fn recover(&self) -> Result<(Self, Vec<usize>)> {
        let (host, survivors) = self.host().recover()?;
        Ok((Self::new(host), survivors))
    }

    /// Refuses a `size` to which this communicator cannot [grow](Self::grow). The argument is called `name`.
    pub fn check_growth(&self, name: &str, size: usize) -> Result<()> {
        let present = self.size();
        if size <= present {
            return Err(invalid(format_args!("grow: {name} is {size}, but must be more than the present {present}")));
        }
        Ok(())
    }

    /// Makes a communicator of `size` ranks, in which those of this one keep their numbers. All of them call it, and at
    /// least one gives the `id` with which the new ranks [join](Self::join). This communicator stays as it is.
    pub fn grow(&self, size: usize, id: Option<UniqueId>) -> Result<Self> {
        self.check_growth("size", size)?;
        let id = self.share_id(id)?;
        let mut settings = self.host().settings().clone();
        settings.timeout = self.host().timeout();
        Self::join(&id, self.rank(), size, &settings)
    }

    /// The id that some of the ranks have.
    fn share_id(&self, id: Option<UniqueId>) -> Result<UniqueId> {
        // The largest of each byte and of its complement: together they show whether all that gave one gave the same.
        let mut bytes = id.map_or([[0; 128]; 2], |id| [id.to_bytes(), id.to_bytes().map(|byte| !byte)]);
        self.allreduce_max(bytes.as_flattened_mut())?;
        let [id, complement] = bytes;
        if id != complement.map(|byte| !byte) {
            return Err(Error::new(ErrorKind::Usage, "grow needs exactly one id, from one or more of the old ranks"));
        }
        UniqueId::from_bytes(id)
    }
}
