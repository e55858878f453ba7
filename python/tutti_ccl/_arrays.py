"""NumPy arrays and types that Tutti knows something about."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tutti_ccl import _native
from tutti_ccl._errors import InvalidArgumentError


def zeros(shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """An array of zeros in memory that other ranks on this host read directly, which saves large calls a copy.

    It takes whole pages. A forked child's writes stay its own, but it sees its parent's on the pages that it has not
    written.
    """
    lengths = [operator.index(length) for length in np.atleast_1d(np.asarray(shape, dtype=object))]
    kind = np.dtype(dtype)
    if kind.hasobject:
        raise InvalidArgumentError("zeros: shared memory cannot hold Python objects")
    size = math.prod(lengths) * kind.itemsize
    if min(lengths, default=0) < 0 or size >= 1 << 63:
        raise InvalidArgumentError(f"zeros: no array has the shape {shape}")
    return np.ndarray(lengths, kind, memoryview(_native.SharedBuffer(size)))


def located(dtype: DTypeLike) -> np.dtype[np.void]:
    """The type that "minloc" and "maxloc" reduce: a `value` of type `dtype`, and a `location` of type `uint64`."""
    kind = np.dtype(dtype)
    if kind.kind not in "iuf" or kind.itemsize > 8 or not kind.isnative:
        raise InvalidArgumentError(f"located: the value must be an integer or a float of up to 64 bits, not {kind}")
    return np.dtype([("value", kind), ("location", np.uint64)], align=True)
