//! Has the engine fill and deliver the copies of calls' [staged](crate::array::Staged) arrays.

use std::sync::Arc;

use pyo3::prelude::*;
use tutti_core::{Staging, Status, Work};

use super::Call;
use crate::array::Staged;

/// The staged arrays of one call, or of several.
#[derive(Clone, Default)]
pub struct Copies {
    pub read: Vec<Arc<Staged>>,
    pub written: Vec<Arc<Staged>>,
    /// For a receive, how many of the runtime's elements make one of the array's.
    pub received_lanes: Option<usize>,
}

impl Copies {
    pub fn is_empty(&self) -> bool {
        self.read.is_empty() && self.written.is_empty()
    }
}

impl Staging for Copies {
    fn copy_in(&self) {
        // SAFETY: the calls keep their arrays until the engine is done with them, and it is their turn.
        self.read.iter().for_each(|staged| unsafe { staged.copy_in() });
    }

    fn copy_out(&self, status: Status) {
        let count = self.received_lanes.map_or(usize::MAX, |lanes| status.count / lanes);
        // SAFETY: as above, and the calls have written that much.
        self.written.iter().for_each(|staged| unsafe { staged.copy_out(count) });
    }
}

/// How calls that are made together relate.
#[derive(Clone, Copy)]
pub enum Batch {
    /// Each has its inputs read and its outputs written in its own turn.
    Separate,
    /// Collectives make up one piece of work, so all their inputs are read before the first and all their outputs are
    /// written after the last.
    Joint,
}

impl Batch {
    /// The staging of call number `at` among `calls`.
    pub fn staging(self, calls: &[Py<Call>], at: usize) -> Option<Box<dyn Staging>> {
        let call = calls[at].get();
        let all = || calls.iter().map(|call| &call.get().copies);
        let mut copies = Copies::default();
        if matches!((self, &call.work), (Self::Joint, Work::Collective(_))) {
            if at == 0 {
                copies.read.extend(all().flat_map(|it| &it.read).cloned());
            }
            if at == calls.len() - 1 {
                copies.written.extend(all().flat_map(|it| &it.written).cloned());
            }
        } else {
            copies = call.copies.clone();
        }
        if copies.is_empty() { None } else { Some(Box::new(copies)) }
    }
}
