//! Reads the blocks of a collective that takes a count for each rank.

use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods};
use tutti_core::Layout;

use crate::error::invalid;

/// Reads a sequence of `ranks` counts, or one of ranges.
pub fn parse_layout(name: &'static str, blocks: &Bound<'_, PyAny>, ranks: usize) -> PyResult<Layout> {
    let refuse = || invalid(format!("{name} are {blocks}, but must be {ranks} counts, or as many ranges of step 1"));
    let blocks: Vec<_> = blocks.try_iter().map_err(|_| refuse())?.take(ranks + 1).collect::<PyResult<_>>()?;
    if blocks.len() != ranks {
        return Err(refuse());
    }
    if !blocks.iter().any(|block| block.is_instance_of::<PyRange>()) {
        let counts: Vec<_> =
            blocks.iter().map(|block| block.extract()).collect::<PyResult<_>>().map_err(|_| refuse())?;
        return Ok(Layout::of_counts(name, &counts));
    }
    let range = |block: &Bound<'_, PyAny>| {
        let range = block.cast::<PyRange>().ok().filter(|range| range.step().is_ok_and(|step| step == 1))?;
        Some(usize::try_from(range.start().ok()?).ok()?..usize::try_from(range.stop().ok()?).ok()?)
    };
    Ok(Layout::of_ranges(name, blocks.iter().map(range).collect::<Option<_>>().ok_or_else(refuse)?))
}
