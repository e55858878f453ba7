//! Launchers that only set variables, as schedulers and PALS do. The shell stands in for them.

use crate::bed::bed;

const SECRET: &str = "TUTTI_SECRET=known-to-this-test-alone";

/// Starts two ranks with these `variables`, in which `$rank` is the rank.
fn two_ranks(variables: &str) -> String {
    format!("for rank in 1 0; do env PRETEND_HOSTS=2 {variables} $PROGRAM & done; wait $!; code=$?; wait; exit $code")
}

#[test]
fn pytorchs_variables_need_only_a_secret() {
    let (bed, torch) = (bed!(), "RANK=$rank WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500");
    let one_task = "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=1 SLURM_STEP_ID=0";
    for outer in ["", one_task] {
        bed.run("mpich", &two_ranks(&format!("{outer} {torch} {SECRET}"))).completes(2, 1);
        bed.run("mpich", &two_ranks(&format!("{outer} {torch}"))).fails_with(&["TUTTI_SECRET"]);
    }
}

#[test]
fn pals_needs_only_a_secret() {
    let pals = "PALS_RANKID=$rank PMI_RANK=$rank PMI_SIZE=2 PALS_LOCAL_SIZE=1 PALS_APID=7 PBS_NODEFILE=nodes";
    let ranks = two_ranks(&format!("{pals} {SECRET}"));
    bed!().run("mpich", &format!("printf 'localhost\\nother\\n' > nodes; {ranks}")).completes(2, 1);
}
