"""Calls on arrays in a GPU's memory."""

import math
from typing import Any, Self

import numpy as np

from tutti_ccl import _native
from tutti_ccl._calls import Array, Blocks, Calls, Compression, Op, Wildcard, outside_group
from tutti_ccl._errors import InvalidArgumentError

# How DLPack and the CUDA array interface spell the default stream, which CUDA also accepts.
LEGACY_STREAM = 1


class Gpu:
    """One rank's GPU in one communicator; see `Communicator.attach`."""

    def __init__(self, core: _native.Communicator) -> None:
        self._core = core

    def on(self, stream: Any) -> "Queue":
        """The communicator's calls, each queued on `stream`: `gpu.on(stream).allreduce(x, x)` returns at once.

        `stream` is one of CuPy, PyTorch or CUDA Python, a `cudaStream_t` as an integer, or None for the default.
        """
        return Queue(self._core, _handle(stream))

    def synchronize(self) -> None:
        """Waits for all that was queued, and raises if a call failed.

        A stream stops at a failed call, so that nothing uses its outputs. This lets it go on.
        """
        self._core.finish()


def _handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if handle is not None and not (isinstance(handle, int) and handle >= 0):
        raise InvalidArgumentError(f"stream is {stream!r}, which is not a CUDA stream")
    return handle or LEGACY_STREAM


class Queue(Calls[None, None]):
    """Calls on one stream.

    An array must live, and be left alone by other streams, until the stream has passed its call. Messages have no tags,
    name their source, and have the same length at both ends.
    """

    def __init__(self, core: _native.Communicator, stream: int) -> None:
        self._core, self._stream = core, stream
        self._producers: set[int] = set()
        """Other streams on which the next call's arrays are being written."""

    def group(self) -> "QueueGroup":
        """Calls that are queued as one launch at the end of `with gpu.on(stream).group() as calls:`."""
        return QueueGroup(self._core, self._stream)

    def _collective(
        self,
        collective: int,
        input: Array,
        output: Array,
        op: Op | None,
        root: int,
        input_blocks: Blocks | None = None,
        output_blocks: Blocks | None = None,
        compression: Compression = None,
        residual: Array = None,
    ) -> None:
        input, output = self._borrow(input), self._borrow(output)
        self._messages(
            [
                self._core.collective(
                    collective, input, output, op, root, input_blocks, output_blocks, compression, residual
                )
            ]
        )

    def _send(self, data: Array, to: int | None, tag: int) -> list[_native.Call]:
        return super()._send(None if to is None else self._borrow(data), to, tag)

    def _receive(self, data: Array, source: int | Wildcard | None, tag: int | Wildcard) -> list[_native.Call]:
        return super()._receive(None if source is None else self._borrow(data), source, tag)

    def _messages(self, calls: list[_native.Call]) -> None:
        producers, self._producers = self._producers - {self._stream}, set()
        self._core.enqueue(calls, [self._stream, *producers])

    def _borrow(self, array: Array) -> object:
        """What the native module takes, ordered after the work that is making the array."""
        if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
            try:
                try:
                    return array.__dlpack__(stream=self._stream, max_version=(1, 0))
                except TypeError:
                    return array.__dlpack__(stream=self._stream)
            except (AssertionError, BufferError, RuntimeError) as error:
                raise InvalidArgumentError(f"an array cannot be borrowed on a stream through DLPack: {error}") from None
        interface = getattr(array, "__cuda_array_interface__", None)
        if interface is None:
            return array
        shape, dtype, (address, is_read_only) = interface["shape"], np.dtype(interface["typestr"]), interface["data"]
        strides = interface.get("strides")
        is_dense = strides is None or all(
            length == 1 or stride == dtype.itemsize * math.prod(shape[axis + 1 :])
            for axis, (length, stride) in enumerate(zip(shape, strides, strict=True))
        )
        if math.prod(shape) and not is_dense or interface.get("mask") is not None:
            raise InvalidArgumentError("an array is masked, or is not contiguous in C order")
        if interface.get("stream"):
            self._producers.add(interface["stream"])
        element = _native.Element(str(dtype), dtype.itemsize)
        return _native.Memory(array, address, math.prod(shape), element, True, not is_read_only)


class QueueGroup(Queue):
    """Collects calls, and queues them when its `with` block ends. After an exception in the block it queues none.

    The collectives run in their order, and then all messages together.
    """

    _calls: list[_native.Call] | None = None

    def __enter__(self) -> Self:
        self._calls = []
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        calls, self._calls = self._calls, None
        if kind is None and calls:
            super()._messages(calls)

    def _messages(self, calls: list[_native.Call]) -> None:
        if self._calls is None:
            raise outside_group()
        self._calls += calls
