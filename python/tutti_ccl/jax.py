"""Runs the collectives of JAX's CPU devices on Tutti. No MPI is needed."""

import ctypes
import os
import sys
from importlib import metadata
from typing import Any

from tutti_ccl._errors import Error, UsageError

_LIBRARY = "libtutti_mpi.so"
_ADDRESS_BYTES = 64
_MESSAGE_BYTES = 1024


def library_path() -> str:
    """The file that JAX loads in place of an MPI, for `MPITRAMPOLINE_LIB`."""
    for file in metadata.files("tutti-ccl") or []:
        if file.name == _LIBRARY:
            return os.path.realpath(str(file.locate()))
    raise UsageError(f"this installation of tutti-ccl has no {_LIBRARY}")


def initialize(**options: Any) -> None:
    """Joins the launcher's job, and takes the place of `jax.distributed.initialize`, which gets the `options`.

    Call it before JAX is imported. In a job of one process it does nothing.
    """
    path = library_path()
    is_chosen = os.path.realpath(os.environ.get("MPITRAMPOLINE_LIB", "")) == path
    # MPItrampoline reads the variable once, when jaxlib is loaded.
    if "jaxlib" in sys.modules and not is_chosen:
        raise UsageError(f"call tutti_ccl.jax.initialize() before JAX is imported, or set MPITRAMPOLINE_LIB={path}")
    os.environ["MPITRAMPOLINE_LIB"] = path

    library = ctypes.CDLL(path)
    rank, size, address = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(_ADDRESS_BYTES)
    # Rank 0 finds a free port, which it should take soon afterwards, and importing JAX is slow.
    import jax

    if code := library.tutti_jax_join(ctypes.byref(rank), ctypes.byref(size), address):
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        library.MPIABI_Error_string(code, message, ctypes.byref(ctypes.c_int()))
        raise Error(message.value.decode())
    if size.value == 1:
        return
    coordinator = address.value.decode()
    defaults = {"cluster_detection_method": "deactivate", "coordinator_bind_address": coordinator}
    jax.config.update("jax_cpu_collectives_implementation", "mpi")
    jax.distributed.initialize(coordinator, size.value, rank.value, **(defaults | options))
