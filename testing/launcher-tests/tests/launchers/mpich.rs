//! MPICH's `mpiexec`, which fails a job whose ranks leave PMI in any but the right way.

use crate::bed::bed;

#[test]
fn starts_on_one_host_and_on_two() {
    let command = "mpiexec -n 3 $PROGRAM; PRETEND_HOSTS=2 mpiexec -launcher fork -hosts a,b -n 3 $PROGRAM";
    bed!().run("mpich", command).completes(3, 2);
}

#[test]
fn starts_through_a_port() {
    bed!().run("mpich", "mpiexec -pmi-port -n 3 $PROGRAM").completes(3, 1);
}

#[test]
fn works_beside_mpi() {
    bed!().beside_mpi("mpich", "mpiexec -n 2", 2);
}

#[test]
fn works_beside_mpi_through_a_port() {
    bed!().beside_mpi("mpich", "mpiexec -pmi-port -n 2", 2);
}

#[test]
fn a_rank_that_deserts_mpi_still_ends_the_job() {
    bed!().run("mpich", "mpiexec -n 2 $STEPS tutti desert").exits_with(3);
}

#[test]
fn an_absent_rank_is_named() {
    bed!().names_the_absent("mpich", "mpiexec -n 2", "PMI_RANK");
}

#[test]
fn a_closed_or_used_socket_is_explained() {
    let bed = bed!();
    bed.run("mpich", "mpiexec -n 2 env PMI_FD=999 $PROGRAM").fails_with(&["PMI_FD 999", "has been closed"]);
    bed.run("mpich", "mpiexec -n 2 sh -c '$PROGRAM; $PROGRAM'").fails_with(&["PMI_FD", "serves one program"]);
}
