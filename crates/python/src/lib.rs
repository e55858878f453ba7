//! `tutti_ccl._native`: what the Python package needs of `tutti-core`. `python/tutti_ccl/_native.pyi` describes it.
//!
//! It is private, and has one general form of each thing. The package puts the NumPy API and the PyTorch backend on
//! top.

mod array;
mod call;
mod communicator;
mod counted;
mod ctrl_c;
mod element;
mod error;
mod exit;
mod flights;
mod ids;
mod lock;
mod objects;
mod operation;
mod request;
mod settings;
mod shared;
mod signals;
mod stacks;
mod tensor;
mod topology;
mod waiting;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        array::Memory,
        call::Call,
        communicator::Communicator,
        element::Element,
        exit::{announce_exit, begin_exit, is_exiting},
        ids::{generate_id, generate_local_id, site, warn_of_open_store, widen_id},
        request::Request,
        settings::setting,
        shared::SharedBuffer,
        signals::with_signals_deferred,
        tensor::TensorCalls,
        topology::{Detector, NodeMemory},
        waiting::uninterrupted,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The collectives' names; a call gives a position in this list.
    #[pyo3::pyfunction]
    fn collectives() -> Vec<&'static str> {
        tutti_plan::Collective::ALL.map(tutti_plan::Collective::name).into()
    }
}
