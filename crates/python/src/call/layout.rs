//! Where the ranks' blocks lie in an array, for the collectives that take a count for each rank.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods};

use crate::error::invalid;

/// A block for each rank, in elements.
pub struct Layout {
    pub ranges: Vec<Range<usize>>,
    /// It was given as counts, which must fill the array.
    pub is_packed: bool,
}

impl Layout {
    /// Reads a sequence of counts, or one of ranges.
    pub fn parse(blocks: &Bound<'_, PyAny>, ranks: usize) -> PyResult<Self> {
        let refuse =
            || invalid(format!("blocks are {blocks}, but must be {ranks} counts, or as many ranges of step 1"));
        let blocks: Vec<_> = blocks.try_iter().map_err(|_| refuse())?.take(ranks + 1).collect::<PyResult<_>>()?;
        let is_packed = !blocks.iter().any(|block| block.is_instance_of::<PyRange>());
        let mut end = 0_usize;
        let place = |block: &Bound<'_, PyAny>| {
            if is_packed {
                let start = end;
                end = start.checked_add(block.extract().ok()?)?;
                return Some(start..end);
            }
            let range = block.cast::<PyRange>().ok().filter(|range| range.step().is_ok_and(|step| step == 1))?;
            let [start, end] = [range.start(), range.stop()].map(|it| usize::try_from(it.ok()?).ok());
            Some(start?..end?).filter(|range| range.start <= range.end)
        };
        let ranges = blocks.iter().map(place).collect::<Option<Vec<_>>>().filter(|ranges| ranges.len() == ranks);
        Ok(Self { ranges: ranges.ok_or_else(refuse)?, is_packed })
    }

    /// Checks that the blocks fit the argument `name`, which has `count` elements.
    pub fn fit(&self, name: &str, count: usize) -> PyResult<()> {
        let end = self.ranges.iter().map(|range| range.end).max().unwrap_or(0);
        match end > count || (self.is_packed && end < count) {
            true => Err(invalid(format!("{name} has {count} elements, but its blocks end at {end}"))),
            false => Ok(()),
        }
    }

    /// The blocks in units of which `lanes` make an element. The runtime refuses a size that saturates.
    pub fn scaled(self, lanes: usize) -> Vec<Range<usize>> {
        self.ranges.into_iter().map(|it| it.start.saturating_mul(lanes)..it.end.saturating_mul(lanes)).collect()
    }
}
