//! Collective communication: allreduce and its kin.
