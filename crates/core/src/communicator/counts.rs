//! Tells each rank of an alltoallv how much it is to receive.

use super::Communicator;
use crate::{Call, Collective, DataType, Error, ErrorKind, Layout, Operation, Result};

/// The counts of an alltoallv whose receivers do not know them.
pub struct Counts {
    sent: Vec<usize>,
    received: Vec<usize>,
}

impl Counts {
    /// Checks that `counts` has an entry for each rank of `comm`, and that they add up to the input's `len`.
    pub fn new(comm: &Communicator, counts: &[usize], len: usize) -> Result<Self> {
        let layout = Layout::of_counts("counts", counts);
        layout.check(comm.size())?;
        layout.fit("input", len, false)?;
        Ok(Self { sent: counts.to_vec(), received: vec![0; counts.len()] })
    }

    /// The collective that exchanges them. Its buffers are valid while this lives.
    pub fn exchange(&mut self) -> Call {
        Call::new(Collective::Alltoall, DataType::U64, Operation::Sum, 1)
            .between(self.sent.as_ptr(), self.received.as_mut_ptr())
    }

    /// After the exchange: what `allocate` makes for the sum of the counts that have come, and those counts.
    ///
    /// If it makes nothing, the communicator fails. The other ranks would wait for this one.
    pub fn into_output<T>(
        self,
        comm: &Communicator,
        allocate: impl FnOnce(usize) -> Option<T>,
    ) -> Result<(T, Vec<usize>)> {
        let total = self.received.iter().fold(0_usize, |total, &count| total.saturating_add(count));
        let refused = || {
            let text =
                format!("rank {} has no memory for the counts that it is sent, which add up to {total}", comm.rank());
            comm.fail(Error::blaming(comm.rank(), ErrorKind::System, text))
        };
        Ok((allocate(total).ok_or_else(refused)?, self.received))
    }
}
