"""Collectives of one number a rank, which return their result."""

from typing import Any

import numpy as np

from tutti_ccl import _collectives as c
from tutti_ccl import _native
from tutti_ccl._arrays import located
from tutti_ccl._calls import Op
from tutti_ccl._errors import InvalidArgumentError

TYPES = (int, float, complex, np.number, np.bool_, tuple)
"""A tuple is a value and its location."""
COLLECTIVES = {c.ALLREDUCE, c.REDUCE, c.BROADCAST, c.ALLGATHER, c.GATHER, c.SCAN, c.EXCLUSIVE_SCAN}


def run(core: _native.Communicator, collective: int, value: Any, op: Op | None, root: int) -> Any:
    """The result in the type of `value`, a list of such for a gather, or None on a rank that gets nothing."""
    input = _array(value)
    gathers = collective in (c.ALLGATHER, c.GATHER)
    output = np.empty(core.size if gathers else 1, input.dtype)
    core.run(core.collective(collective, input, output, op, root))
    if core.rank != root if collective in (c.REDUCE, c.GATHER) else collective == c.EXCLUSIVE_SCAN and core.rank == 0:
        return None
    results = list(output) if isinstance(value, np.generic) else output.tolist()
    return results if gathers else results[0]


def _array(value: Any) -> Any:
    if isinstance(value, tuple):
        if len(value) != 2 or not isinstance(value[1], int | np.integer) or not 0 <= value[1] < 1 << 64:
            raise InvalidArgumentError(f"input is {value}, but a tuple must be a value and a location of at least 0")
        return np.array([value], located(_array(value[0]).dtype))
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise InvalidArgumentError(f"input is {value}, but a Python integer travels as 64 bits with a sign")
    return np.array([value])
