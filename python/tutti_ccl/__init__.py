"""Collective communication for NumPy and other arrays, among the processes of a job.

    import numpy as np
    import tutti_ccl

    comm = tutti_ccl.Communicator.from_env()  # one of four ranks under `tutti run -n 4`; alone, the only one
    gradient = np.ones(1000)
    comm.allreduce(gradient, gradient, "average")
    total = comm.allreduce(comm.rank)

PyTorch needs no import of this package: `torch.distributed.init_process_group("tutti")` finds it.
"""

from tutti_ccl import _native
from tutti_ccl._arrays import located, zeros
from tutti_ccl._calls import ANY, Compression, Op, PremulSum
from tutti_ccl._communicator import Communicator, generate_id
from tutti_ccl._errors import (
    AbortedError,
    Error,
    InvalidArgumentError,
    MismatchError,
    PeerLostError,
    SettingError,
    TimedOutError,
    UsageError,
)
from tutti_ccl._gpu import Gpu
from tutti_ccl._native import NodeMemory
from tutti_ccl._requests import Group, Request, Status
from tutti_ccl._stragglers import Straggler
from tutti_ccl._topology import GpuSite, Topology

__version__: str = _native.VERSION
__all__ = [
    "ANY",
    "AbortedError",
    "Communicator",
    "Compression",
    "Error",
    "Gpu",
    "GpuSite",
    "Group",
    "InvalidArgumentError",
    "MismatchError",
    "NodeMemory",
    "Op",
    "PeerLostError",
    "PremulSum",
    "Request",
    "SettingError",
    "Status",
    "Straggler",
    "TimedOutError",
    "Topology",
    "UsageError",
    "generate_id",
    "located",
    "zeros",
]
