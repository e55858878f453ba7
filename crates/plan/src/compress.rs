//! Gives the transfers of a schedule their [`WireFormat`]. Algorithms write plain schedules, and know nothing of it.

use crate::Operand::Output;
use crate::{Collective, Layout, Rank, Schedule, Strategy, Task, Unrolled, WireFormat};

impl Schedule {
    /// Gives `format` to each step that has a link to a rank for which `is_remote` holds.
    #[must_use]
    pub fn compressed(mut self, collective: Collective, format: WireFormat, is_remote: impl Fn(Rank) -> bool) -> Self {
        for step in self.lanes.iter_mut().flatten().flat_map(|round| &mut round.steps) {
            let mut peers = step.sources.iter().chain(&step.destinations).filter_map(|operand| operand.peer());
            if peers.any(&is_remote) {
                step.wire = format;
            }
            // A rank that shares its result must keep what the others get.
            let shares_result = collective.gives_all_the_same() && step.sources == [Output];
            if step.quantises() && shares_result && !step.destinations.contains(&Output) {
                step.destinations.push(Output);
            }
        }
        self
    }
}

impl Strategy {
    /// Whether what it sends between hosts may travel in int8. A flat one must then have one rank on each host.
    pub fn suits_int8(&self, collective: Collective) -> bool {
        let between_hosts = match self {
            Self::Flat(algorithm) => Some(algorithm),
            Self::Layered(hierarchy) => hierarchy.stages().iter().find(|(stage, _)| stage.level == 0).map(|it| &it.1),
        };
        between_hosts.is_some_and(|algorithm| algorithm.suits_int8(collective))
    }

    /// [`Self::schedule`], with `format` for the transfers between hosts. In int8 the strategy must
    /// [suit](Self::suits_int8) that.
    pub fn compressed_schedule(&self, task: &Task, layout: Option<&Layout>, format: WireFormat) -> Schedule {
        let schedule = self.schedule(task, layout);
        match (format, self, layout) {
            (WireFormat::Plain, ..) => schedule,
            (WireFormat::Int8, Self::Layered(_), Some(layout)) => {
                let host = |rank| layout.tree(task.collective).path(rank)[0].child;
                let own = host(task.rank);
                schedule.compressed(task.collective, format, |peer| host(peer) != own)
            }
            // The peers of a repeated round change, so the engine looks which links of a lossless step cross.
            _ => schedule.compressed(task.collective, format, |_| true),
        }
    }

    /// [`Self::compressed_schedule`] in the form that engines run. Only a hierarchy needs the layout.
    ///
    /// # Errors
    ///
    /// If the format is int8 and the strategy does not suit that, or if it is an algorithm that does not
    /// [cover](crate::Algorithm::covers) the task.
    pub fn unroll(&self, task: Task, layout: Option<&Layout>, format: WireFormat) -> Result<Unrolled, String> {
        let Task { collective, ranks, root, .. } = task;
        if format == WireFormat::Int8 && !self.suits_int8(collective) {
            return Err(format!("{self} cannot run {collective} in int8"));
        }
        if let Self::Flat(algorithm) = self
            && !algorithm.covers(&task)
        {
            return Err(format!("{algorithm} has no schedule for {collective} on {ranks} ranks with root {root}"));
        }
        Ok(Unrolled::new(self.compressed_schedule(&task, layout, format), task))
    }
}
