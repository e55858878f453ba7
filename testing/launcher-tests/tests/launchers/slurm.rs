//! Slurm's `srun`, on a cluster of two nodes.

use crate::bed::bed;

#[test]
fn starts_on_one_host_and_on_two() {
    let command = "srun -N 1 -n 3 $PROGRAM
        for mpi in pmi2 pmix; do
            srun --mpi=$mpi -N 1 -n 3 $PROGRAM
            PRETEND_HOSTS=2 srun --mpi=$mpi -N 2 -n 3 -m cyclic $PROGRAM
        done";
    bed!().run("slurm", command).completes(3, 5);
}

#[test]
fn plain_srun_across_hosts_gives_a_remedy_that_works() {
    let bed = bed!();
    let remedy = ["--mpi=pmi2", "--mpi=pmix", "TUTTI_SECRET"];
    bed.run("slurm", "PRETEND_HOSTS=2 srun -N 2 -n 2 $PROGRAM").fails_with(&remedy);
    let command = "TUTTI_SECRET=known-to-this-test-alone PRETEND_HOSTS=2 srun -N 2 -n 2";
    bed.run("slurm", &format!("{command} $PROGRAM")).completes(2, 1);
}

#[test]
fn works_beside_mpich() {
    bed!().beside_mpi("mpich", "srun --mpi=pmi2 -N 2 -n 2", 2);
}

#[test]
fn works_beside_open_mpi() {
    bed!().beside_mpi("openmpi", "srun --mpi=pmix -N 2 -n 2", 2);
}

#[test]
fn an_absent_rank_is_named() {
    bed!().names_the_absent("slurm", "srun --mpi=pmix -N 2 -n 2", "SLURM_PROCID");
}
