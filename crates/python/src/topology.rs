//! The machine's nodes and GPUs, and memory on a node. `tutti_ccl.Topology` is put on top.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use tutti_topology::{Gpu, GpuName, IdSet, memory};

use crate::error::{exception, invalid, natural};
use crate::settings::{self, Overrides};

/// A GPU's bus id, its node and its memory's node.
type Site = (String, Option<u32>, Option<u32>);

fn site(gpu: &Gpu) -> Site {
    (gpu.bus_id.into(), gpu.numa_node, gpu.memory_node)
}

fn list(ids: IdSet) -> Vec<u32> {
    ids.iter().collect()
}

/// Lets other threads run meanwhile, since starting CUDA takes seconds.
fn ask<T: Send>(py: Python<'_>, question: impl Send + FnOnce() -> tutti_topology::Result<T>) -> PyResult<T> {
    py.detach(question).map_err(|error| exception(error.into()))
}

/// A machine that has been read. Its methods take a GPU by its bus id.
#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct Detector(tutti_topology::Detector);

#[pymethods]
impl Detector {
    #[new]
    fn new(py: Python<'_>, overrides: Overrides) -> PyResult<Self> {
        let settings = settings::load(&overrides)?;
        py.detach(|| tutti_core::detect_topology(&settings)).map(Self).map_err(exception)
    }

    fn json(&self) -> String {
        self.0.machine.to_json().to_string()
    }

    fn gpu(&self, py: Python<'_>, bus_id: Option<&str>, ordinal: Option<i64>) -> PyResult<Site> {
        let ordinal = ordinal.map(|ordinal| natural("the GPU's ordinal", ordinal)).transpose()?;
        let name = bus_id.map(GpuName::BusId).or(ordinal.map(GpuName::Ordinal)).unwrap_or(GpuName::Current);
        ask(py, || self.0.gpu(name).map(site))
    }

    fn visible_gpus(&self, py: Python<'_>) -> PyResult<Vec<Site>> {
        ask(py, || Ok(self.0.visible_gpus()?.into_iter().map(site).collect()))
    }

    fn gpus_on(&self, py: Python<'_>, node: i64) -> PyResult<Vec<Site>> {
        let node = natural("node", node)?;
        ask(py, || Ok(self.0.gpus_on(node)?.into_iter().map(site).collect()))
    }

    fn cpus_on(&self, py: Python<'_>, node: i64) -> PyResult<Vec<u32>> {
        let node = natural("node", node)?;
        ask(py, || self.0.cpus_on(node).map(list))
    }

    fn ordinal(&self, py: Python<'_>, gpu: &str) -> PyResult<Option<usize>> {
        ask(py, || self.0.ordinal(self.0.gpu(gpu.into())?))
    }

    fn cpus_beside(&self, py: Python<'_>, gpu: &str) -> PyResult<Vec<u32>> {
        ask(py, || self.0.cpus_beside(self.0.gpu(gpu.into())?).map(list))
    }

    fn bind_beside(&self, py: Python<'_>, gpu: &str) -> PyResult<Vec<u32>> {
        ask(py, || self.0.bind_beside(self.0.gpu(gpu.into())?).map(list))
    }

    fn allocate(&self, py: Python<'_>, node: i64, size: i64, gpu: Option<&str>) -> PyResult<NodeMemory> {
        let node = natural("node", node)?;
        let size = natural("size", size)?;
        ask(py, || {
            let mut pages = memory::NodeMemory::new(&self.0.machine, node, size)?;
            gpu.map_or(Ok(()), |gpu| self.0.register(&mut pages, self.0.gpu(gpu.into())?))?;
            Ok(NodeMemory { pages: Some(pages), views: AtomicUsize::new(0) })
        })
    }
}

/// Zeroed bytes on one NUMA node, for `memoryview`, `numpy.frombuffer` or `torch.frombuffer`.
///
/// They are unregistered and freed by `free`, at the end of a `with` block, or when nothing refers to them.
#[pyclass(module = "tutti_ccl")]
pub struct NodeMemory {
    pages: Option<memory::NodeMemory>,
    views: AtomicUsize,
}

impl NodeMemory {
    fn pages(&self) -> PyResult<&memory::NodeMemory> {
        self.pages.as_ref().ok_or_else(|| invalid("the memory has been freed"))
    }
}

#[pymethods]
impl NodeMemory {
    /// The address of the first byte, which starts a page.
    #[getter]
    fn address(&self) -> PyResult<usize> {
        Ok(self.pages()?.as_ptr().expose_provenance())
    }

    /// Unregisters and frees the memory. It raises `BufferError` while a view or an array of it exists.
    fn free(&mut self) -> PyResult<()> {
        if *self.views.get_mut() > 0 {
            return Err(PyBufferError::new_err("cannot free the memory while a view or an array of it exists"));
        }
        self.pages = None;
        Ok(())
    }

    fn __len__(&self) -> PyResult<usize> {
        Ok(self.pages()?.len())
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __exit__(
        &mut self,
        _kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _trace: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        self.free()
    }

    /// # Safety
    /// Python calls it, with a view to fill.
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let own = this.try_borrow()?;
        let data = own.pages()?.as_ptr();
        let size = own.pages()?.len();
        // SAFETY: Python passes a view to fill, which then holds this object. `free` refuses until it is released.
        if unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), data.cast(), size as isize, 0, flags) } != 0 {
            return Err(PyErr::fetch(this.py()));
        }
        own.views.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    /// # Safety
    /// Python calls it once for each view that it was given.
    unsafe fn __releasebuffer__(&self, _view: *mut ffi::Py_buffer) {
        self.views.fetch_sub(1, Ordering::Relaxed);
    }
}
