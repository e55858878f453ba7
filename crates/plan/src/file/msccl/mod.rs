//! Imports the XML that MSCCL's tools write.
//!
//! Such a program counts on links that buffer, and is written for calls either in place or not. So its steps are not
//! translated one by one. What is kept is which data crosses which link, and in which order:
//!
//! 1. [`xml`] reads the program.
//! 2. [`dataflow`] runs it on symbolic [`values`] with unlimited buffering, and checks the outputs.
//! 3. [`jobs`] drops what no output needs, and joins reductions.
//! 4. [`storage`] gives each value a place in memory.
//! 5. [`rounds`] puts each send in one round with its receive, so that nothing needs buffering.
//!
//! The verifier then proves the result like any other.

mod dataflow;
mod jobs;
mod markup;
mod rounds;
mod storage;
mod values;
mod xml;

use super::error::BadFile;
use super::limits;
use crate::{FlawKind, Proved};
use dataflow::Dataflow;
use jobs::{Fusion, Job};
use storage::{Overwriting, Storage};

pub(super) fn import(source: &str) -> Result<Proved, BadFile> {
    let dataflow = Dataflow::run(&xml::read(source)?)?;
    for fusion in [Fusion::SameLevel, Fusion::Whole, Fusion::None] {
        if let Some(proved) = arrange(&dataflow, &jobs::list(&dataflow, fusion)).map_err(BadFile::anywhere)? {
            return Ok(proved);
        }
    }
    let cause = "its ranks add the inputs in different groupings, so they would get different floats";
    Err(BadFile::anywhere(cause.into()))
}

/// Returns nothing if ranks would reduce in different orders.
fn arrange(dataflow: &Dataflow, jobs: &[Job]) -> Result<Option<Proved>, String> {
    let prove = |overwriting| {
        let storage = Storage::assign(dataflow, jobs, overwriting)?;
        let schedules = rounds::schedules(dataflow, jobs, &storage);
        limits::check_schedules(&schedules)?;
        Ok::<_, String>(Proved::new(dataflow.shape.collective, 0, schedules))
    };
    let mut outcome = prove(Overwriting::Trailing)?;
    if outcome.as_ref().is_err_and(|flaw| flaw.kind != FlawKind::Divergent) {
        outcome = prove(Overwriting::Later)?;
    }
    match outcome {
        Ok(proved) => Ok(Some(proved)),
        Err(flaw) if flaw.kind == FlawKind::Divergent => Ok(None),
        Err(flaw) => Err(format!("its steps could not be put into rounds: {flaw}")),
    }
}
