//! Tells the launcher from the environment.
//!
//! Launchers nest, and the outer one's variables leak through. So each is tried before those that may have started
//! it, and the rank and the size always come from the same one. A process becomes a job of one rank only if no variable
//! speaks of more.

mod environment;
mod launchers;
#[cfg(test)]
mod tests;

pub use environment::Environment;

use crate::Job;
use crate::error::{Error, Result};

type Reader = fn(&Environment) -> Result<Job>;

/// The variables that together give a launcher away, and what reads the rest.
const LAUNCHERS: &[(&[&str], Reader)] = &[
    (&["TORCHELASTIC_RUN_ID"], launchers::torchrun),
    (&["OMPI_COMM_WORLD_RANK"], launchers::mpirun),
    (&["PMI_FD"], launchers::pmi_socket),
    (&["PMI_PORT", "PMI_ID"], launchers::pmi_port),
    (&["PMIX_NAMESPACE", "PMIX_RANK"], launchers::pmix),
    (&["PALS_RANKID"], launchers::pals),
    // A batch script has SLURM_PROCID and SLURM_NTASKS without being one of several ranks.
    (&["SLURM_STEP_NUM_TASKS"], launchers::srun),
    (&["RANK", "WORLD_SIZE"], launchers::torch_variables),
];

/// The variables in which launchers, known or not, give the size of their job. Slurm's are left out, since MPI's
/// launchers start their own daemons as a step of several tasks.
const SIZES: [&str; 11] = [
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "FLUX_JOB_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "JSM_NAMESPACE_SIZE",
    "HOROVOD_SIZE",
    "MPIRUN_NPROCS",
    "MP_PROCS",
    // These count only one host's ranks.
    "MPI_LOCALNRANKS",
    "LOCAL_WORLD_SIZE",
];

/// The variables in which they give a process's rank. One above zero shows that there are other processes.
const RANKS: [&str; 6] = ["RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "ALPS_APP_PE", "MV2_COMM_WORLD_RANK"];

pub fn job(environment: &Environment) -> Result<Option<Job>> {
    let found = LAUNCHERS.iter().find(|(marks, _)| marks.iter().all(|mark| environment.has(mark)));
    let read = |(marks, read): &(&[&str], Reader)| {
        read(environment).map_err(|error| error.within(format_args!("a launcher has set {}", marks[0])))
    };
    let job = found.map(read).transpose()?.map(|outer| spawned_within(&outer, environment).unwrap_or(outer));
    if job.as_ref().is_none_or(|job| job.size == 1) {
        refuse_larger_job(job.as_ref(), environment)?;
    }
    Ok(job)
}

/// The job of PyTorch's variables, if each of `outer`'s ranks has started several of its workers.
fn spawned_within(outer: &Job, environment: &Environment) -> Option<Job> {
    let inner = launchers::torch_variables(environment).ok()?;
    let workers = inner.size / outer.size;
    (workers > 1 && inner.size.is_multiple_of(outer.size) && inner.rank / workers == outer.rank).then_some(inner)
}

fn refuse_larger_job(alone: Option<&Job>, environment: &Environment) -> Result<()> {
    let above = |limit: u32| move |name| Some((name, environment.number::<u32>(name).ok().filter(|&it| it > limit)?));
    let claim = SIZES.into_iter().find_map(above(1)).or_else(|| RANKS.into_iter().find_map(above(0)));
    let Some((name, value)) = claim else { return Ok(()) };
    let conflict = match alone {
        Some(job) => format!("{} has started a job of one rank", job.launcher),
        None => "it is not one that Tutti knows".into(),
    };
    Err(Error::new(format!(
        "a launcher has set {name} to {value}, but {conflict}: set TUTTI_WORLD_SIZE=1 to run alone, or else set \
         TUTTI_RANK and TUTTI_WORLD_SIZE, and {}",
        launchers::BY_HAND
    )))
}

/// The values of all variables by which launchers are known. They change when another launcher starts the process.
pub fn marks(environment: &Environment) -> String {
    let names = LAUNCHERS.iter().flat_map(|(marks, _)| marks.iter()).chain(&SIZES);
    Vec::from_iter(names.filter_map(|name| Some(format!("{name}={}", environment.text(name).ok()?)))).join(" ")
}
