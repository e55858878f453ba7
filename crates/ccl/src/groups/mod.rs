//! Which ranks of a training job work together, and how a group's calls would run on GPUs. Nothing here communicates.
//!
//! ```
//! use tutti_ccl::groups::{Axis, Collective, GpuModel, Library, Parallelism, Placement, Protocol};
//!
//! // 64 ranks with tensor groups of 4, 2 pipeline stages and no experts.
//! let ranks = Parallelism::new(64, 4, 2, 1)?.group(Axis::Data, 5)?;
//! assert_eq!(ranks, [1, 5, 9, 13, 17, 21, 25, 29]);
//!
//! let placement = Placement::new(GpuModel::H100, 8, &ranks)?;
//! assert_eq!(placement.channels().rings[1], [5, 1, 13, 9, 21, 17, 29, 25]);
//! assert_eq!(placement.choice(Library::Nccl, Collective::Allreduce, 1024)?.protocol, Protocol::Ll);
//! # Ok::<(), tutti_ccl::Error>(())
//! ```
//!
//! Every error is of kind [`InvalidArgument`](crate::ErrorKind::InvalidArgument).

mod names;
mod parallelism;
mod placement;

pub use names::{Axis, Collective, GpuModel, Library, Protocol};
pub use parallelism::Parallelism;
pub use placement::{Channels, Choice, Placement, TreeNode};

use crate::{Error, Result, invalid};

fn refusal(cause: impl std::fmt::Display) -> Error {
    invalid(format_args!("{cause}"))
}

fn narrow(number: usize) -> Result<u32> {
    number.try_into().map_err(|_| invalid(format_args!("{number} is too large for a rank or a number of ranks")))
}

fn widen(ranks: impl IntoIterator<Item = u32>) -> Vec<usize> {
    ranks.into_iter().map(|rank| rank as usize).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_outside_the_job_or_out_of_order_are_refused() {
        let sizes = Parallelism::new(8, 2, 2, 1).unwrap();
        assert_eq!(sizes.groups(Axis::Data), [[0, 2], [1, 3], [4, 6], [5, 7]]);
        assert_eq!((sizes.index(Axis::Pipeline, 7).unwrap(), sizes.size(Axis::ExpertData)), (1, 2));
        let place = |ranks: &[usize]| Placement::new(GpuModel::H20, 8, ranks).unwrap_err();
        let errors = [
            (sizes.group(Axis::Data, 8).unwrap_err(), "no rank 8 among 8"),
            (Parallelism::new(8, 3, 1, 1).unwrap_err(), "does not divide"),
            (place(&[]), "at least one rank"),
            (place(&[0, 8, 1, 9]), "must ascend"),
            (place(&[1 << 32]), "too large"),
        ];
        for (error, cause) in errors {
            assert!(error.kind() == crate::ErrorKind::InvalidArgument && error.to_string().contains(cause), "{error}");
        }
    }
}
