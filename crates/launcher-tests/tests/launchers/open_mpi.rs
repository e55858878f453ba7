//! Open MPI's `mpirun`.

use crate::bed::bed;

/// Each host gets a daemon, and so a PMIx server, of its own.
const TWO_HOSTS: &str =
    "mpirun --mca plm_ssh_agent pretend-ssh --host a:2,b:1 --bind-to none -x PRETEND_HOSTS=2 -x TUTTI_INTERFACES -n 3";

#[test]
fn starts_on_one_host_and_on_two() {
    bed!().run("openmpi", &format!("mpirun --oversubscribe -n 3 $PROGRAM; {TWO_HOSTS} $PROGRAM")).completes(3, 2);
}

#[test]
fn programs_in_a_row_get_a_ticket_each() {
    let rank = "$PROGRAM; [ $PMIX_RANK = 1 ] || sleep 0.3; $PROGRAM";
    bed!().run("openmpi", &format!("mpirun --oversubscribe -n 2 sh -c '{rank}'")).completes(2, 2);
}

#[test]
fn works_beside_mpi() {
    bed!().beside_mpi("openmpi", "mpirun --oversubscribe -n 2", 2);
}

/// These are the two ways that the manual advises, since `MPI_Init` often hangs here after any earlier use of libpmix.
#[test]
fn on_two_hosts_mpi_starts_first_or_tutti_has_a_rendezvous() {
    let by_hand = "-x TUTTI_RENDEZVOUS=127.0.0.1:7100 -x TUTTI_SECRET=known-to-this-test-alone";
    let command = format!("{TWO_HOSTS} $STEPS mpi dawdle tutti fork mpi; {TWO_HOSTS} {by_hand} $STEPS tutti mpi");
    bed!().run("openmpi", &command).completes(3, 2).says("MPI has 3 ranks", 9);
}

#[test]
fn works_beside_an_mpi_with_its_pmix_built_in() {
    bed!().beside_mpi("openmpi4", "mpirun --mca plm isolated --oversubscribe -n 2", 2);
}

#[test]
fn an_absent_rank_is_named() {
    let launcher = "mpirun --oversubscribe -n 2";
    bed!().names_the_absent("openmpi", launcher, "PMIX_RANK");
}

#[test]
fn a_wrong_library_is_named() {
    let bed = bed!();
    for (library, cause) in [("/absent/libpmix.so", "No such file"), ("libm.so.6", "PMIx_Init")] {
        let command = format!("TUTTI_PMIX_LIBRARY={library} mpirun --oversubscribe -n 2 $PROGRAM");
        bed.run("openmpi", &command).fails_with(&[library, cause, "TUTTI_PMIX_LIBRARY"]);
    }
}
