//! Unique ids, and what the PyTorch backend needs in order to hand them round.

use pyo3::prelude::*;
use tutti_core::UniqueId;

use crate::error::{exception, invalid};
use crate::settings::{self, Overrides};

pub fn parse(id: &[u8]) -> PyResult<UniqueId> {
    let id = id.try_into().map_err(|_| invalid(format!("id has {} bytes, but a unique id has 128", id.len())))?;
    UniqueId::from_bytes(id).map_err(exception)
}

/// A new unique id, for which this process listens.
#[pyfunction]
pub fn generate_id(overrides: Overrides) -> PyResult<[u8; 128]> {
    UniqueId::generate(&settings::load(&overrides)?).map(UniqueId::to_bytes).map_err(exception)
}

/// One that serves only the processes of this [`site`].
#[pyfunction]
pub fn generate_local_id(overrides: Overrides) -> PyResult<[u8; 128]> {
    UniqueId::generate_local(&settings::load(&overrides)?).map(UniqueId::to_bytes).map_err(exception)
}

/// Starts to listen on the network for a local id, and returns the id for the ranks that come that way.
#[pyfunction]
pub fn widen_id(id: &[u8], overrides: Overrides) -> PyResult<[u8; 128]> {
    parse(id)?.widen(&settings::load(&overrides)?).map(UniqueId::to_bytes).map_err(exception)
}

/// The same for processes that can meet without a network.
#[pyfunction]
pub fn site() -> [u8; 8] {
    tutti_core::site().to_le_bytes()
}

/// Says, once, that anybody may join a job that has no secret.
#[pyfunction]
pub fn warn_of_open_store() -> PyResult<()> {
    settings::load(&Overrides::new()).map(|settings| tutti_core::warn_of_open_store(&settings))
}
