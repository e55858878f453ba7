//! Descriptions of work that hold their arrays, and whose lengths and types have been checked.

mod collective;
mod compression;
mod layout;
mod overlap;
mod staging;

use pyo3::prelude::*;
use tutti_core::{Incoming, Outgoing, Work};

pub use collective::Arguments;
pub use compression::Compression;
pub use layout::parse_layout;
pub use overlap::find_race;
pub use staging::Batch;
use staging::Copies;

use crate::array::{Array, Span};
use crate::error::{invalid, natural};

/// A call that has not been made yet.
#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct Call {
    /// Its pointers are valid for its counts while `arrays` and `residual` live.
    pub work: Work,
    arrays: [Option<Array>; 2],
    residual: Option<Array>,
    pub copies: Copies,
}

// SAFETY: the pointers in `work` are to memory that `arrays` keeps valid on any thread.
unsafe impl Send for Call {}
// SAFETY: as above, and nothing in it changes.
unsafe impl Sync for Call {}

#[pymethods]
impl Call {
    #[staticmethod]
    fn send(data: &Bound<'_, PyAny>, to: i64, tag: i64) -> PyResult<Self> {
        Self::of_send(Array::borrow("data", data, false)?, to, tag)
    }

    #[staticmethod]
    fn receive(data: &Bound<'_, PyAny>, source: Option<i64>, tag: Option<i64>, exact: bool) -> PyResult<Self> {
        Self::of_receive(Array::borrow("data", data, true)?, source, tag, exact)
    }

    /// Refuses a send and a receive that share memory.
    fn require_apart(&self, other: &Self) -> PyResult<()> {
        find_race([self, other].into_iter()).map_or(Ok(()), |_| Err(invalid("sendrecv: input and output overlap")))
    }
}

impl Call {
    pub fn of_send(array: Array, to: i64, tag: i64) -> PyResult<Self> {
        let to = natural("to", to)?;
        let tag = natural("tag", tag)?;
        let data = pointer(array.span.address);
        let element = array.span.element;
        let count = array.span.count * element.lanes();
        let data_type = element.data_type;
        let work = Work::Send(Outgoing { data, count, data_type, meaning: element.meaning(), to, tag });
        let copies = Copies { read: array.staged.iter().cloned().collect(), ..Copies::default() };
        Ok(Self { work, arrays: [Some(array), None], residual: None, copies })
    }

    pub fn of_receive(array: Array, source: Option<i64>, tag: Option<i64>, exact: bool) -> PyResult<Self> {
        let from = source.map(|source| natural("source", source)).transpose()?;
        let tag = tag.map(|tag| natural("tag", tag)).transpose()?;
        let data = pointer(array.span.address);
        let element = array.span.element;
        let count = array.span.count * element.lanes();
        let data_type = element.data_type;
        let work = Work::Receive(Incoming { data, count, data_type, meaning: element.meaning(), from, tag, exact });
        let written = Vec::from_iter(array.written_copy("data")?);
        let received_lanes = Some(element.lanes().max(1));
        Ok(Self {
            work,
            arrays: [Some(array), None],
            residual: None,
            copies: Copies { read: Vec::new(), written, received_lanes },
        })
    }

    /// Whether its input and output share no memory.
    pub fn is_apart(&self) -> bool {
        let [Some(input), Some(output)] = self.arrays.each_ref().map(|it| it.as_ref().map(|it| it.span)) else {
            return true;
        };
        let end = |span: Span| span.address + span.count * span.element.size;
        end(input) <= output.address || end(output) <= input.address
    }

    /// Whether any of its arrays is on a GPU, or else on the host.
    pub fn touches(&self, device: bool) -> bool {
        self.arrays.iter().flatten().any(|array| array.span.is_on_device == device)
    }
}

fn pointer(address: usize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address)
}
