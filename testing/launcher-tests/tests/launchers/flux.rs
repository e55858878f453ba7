//! A mock of Flux, whose PMI has no published names.

use crate::bed::bed;

#[test]
fn starts_on_one_host_and_on_two() {
    bed!().run("mpich", "pretend-flux 3 $PROGRAM; PRETEND_HOSTS=2 pretend-flux 3 $PROGRAM").completes(3, 2);
}
