//! An alltoallv whose receivers learn their counts from the senders.

use pyo3::prelude::*;
use tutti_core::{Collective, Communicator, Counts, Layout, Status, Work};

use crate::array::Array;
use crate::call::{Arguments, Call, Compression};
use crate::error::exception;
use crate::flights::Received;

/// Sends each rank its `counts` of the `rows` of `input`. Returns the output that `allocate` made for a number of
/// elements, and the rows from each rank. `run_work` is given a call whose buffers are valid until it returns.
pub fn alltoall<'py>(
    comm: &Communicator,
    (input, rows): (&Bound<'py, PyAny>, usize),
    counts: &[usize],
    allocate: &Bound<'py, PyAny>,
    run: impl FnOnce(Py<Call>) -> PyResult<Received>,
    run_work: impl FnOnce(Work) -> PyResult<Status>,
) -> PyResult<(Bound<'py, PyAny>, Vec<usize>)> {
    let py = input.py();
    Array::borrow("input", input, false)?;
    let row: usize = input.getattr("shape")?.extract::<Vec<usize>>()?.iter().skip(1).product();
    let mut exchanged = Counts::new(comm, counts, rows).map_err(exception)?;
    run_work(Work::Collective(exchanged.exchange()))?;
    let (output, received) =
        exchanged.into_output(comm, |rows| allocate.call1((rows.checked_mul(row)?,)).ok()).map_err(exception)?;
    let layout =
        |name, rows: &[usize]| Some(Layout::of_counts(name, &Vec::from_iter(rows.iter().map(|rows| rows * row))));
    let arguments = Arguments {
        compression: Compression::default(),
        task: tutti_core::task(Collective::Alltoallv, 0, comm.rank(), comm.size()).map_err(exception)?,
        input,
        output: &output,
        op: &py.None().into_bound(py),
        input_blocks: layout("counts", counts),
        output_blocks: layout("received", &received),
    };
    run(Py::new(py, arguments.bind()?)?)?;
    Ok((output, received))
}
