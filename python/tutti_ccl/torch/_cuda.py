"""Collectives of CUDA tensors. As with NCCL they are queued on a stream, and waiting makes another stream wait."""

import time
from collections.abc import Sequence
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tutti_ccl import _leaving, _native
from tutti_ccl.torch._batch import Batch
from tutti_ccl.torch._tensors import copy_all, is_plain, require_writable, resolved
from tutti_ccl.torch._work import Work, still_running

_cuda: Any = torch.cuda
POLL_SECONDS = 0.0005


class Streams:
    """A group's GPU, which is that of its first CUDA tensor. Making this is a collective."""

    def __init__(self, core: _native.Communicator, device: torch.device) -> None:
        core.attach(device.index)
        _leaving.with_gpus.add(core)
        self.core, self.device, self._side = core, device, _cuda.Stream(device)
        self._unjoined: tuple[Any, bool] | None = None
        """The event after the last work on the group's own stream, and whether it is part of a graph's capture."""

    def join(self) -> None:
        """Makes the current stream wait for the group's own, unless the program has waited for that itself."""
        unjoined, self._unjoined = self._unjoined, None
        # CUDA allows no wait between a capture and what is outside it.
        if unjoined and unjoined[1] == _cuda.is_current_stream_capturing():
            _cuda.current_stream(self.device).wait_event(unjoined[0])

    def wait_for(self, event: Any) -> None:
        """Makes the current stream wait for an event on the group's own."""
        _cuda.current_stream(self.device).wait_event(event)
        if self._unjoined and self._unjoined[0] is event:
            self._unjoined = None

    def run(self, batch: Batch) -> None:
        """Queues the calls on the current stream, after the group's earlier ones and their copies."""
        self.join()
        self._enqueue(batch)

    def start(self, batch: Batch, outputs: Sequence[Tensor]) -> Work:
        """Queues them on the group's own stream, after all that is on the current one."""
        self._side.wait_stream(_cuda.current_stream(self.device))
        # The allocator must not give their memory to the current stream while this one needs it.
        for tensor in chain(batch.on_device, *batch.copies_in, *batch.copies_out):
            tensor.record_stream(self._side)
        with _cuda.stream(self._side):
            self._enqueue(batch)
            # Completing a future records the current stream, for those who wait on it.
            future: Any = torch.futures.Future(devices=[self.device])
            future.set_result(list(outputs))
            event = self._side.record_event()
            self._unjoined = event, _cuda.is_current_stream_capturing()
            return StreamWork(outputs, self, event, future)

    def _enqueue(self, batch: Batch) -> None:
        if batch.copies_in:
            copy_all(batch.copies_in)
        self.core.enqueue(batch.calls, [_cuda.current_stream(self.device).cuda_stream])
        if batch.copies_out:
            copy_all(batch.copies_out)


class HostReceive:
    """The room in host memory for a message to a CUDA tensor."""

    def __init__(self, tensor: Tensor) -> None:
        is_plain(tensor)
        self._tensor, self._stream = resolved(tensor), _cuda.current_stream(tensor.device)
        require_writable(self._tensor)
        self.room = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")

    def deliver(self, count: int) -> None:
        """Copies the `count` elements that have come, on the stream that was current when the receive was posted."""
        with _cuda.stream(self._stream), torch.inference_mode():
            if count < self.room.numel():
                self.room[count:] = self._tensor.flatten()[count:]
            copy_all([(self._tensor, self.room.view(self._tensor.shape))])


class StreamWork(Work):
    """Work that ends at an event."""

    def __init__(self, outputs: Sequence[Tensor], streams: Streams, event: Any, future: Any) -> None:
        super().__init__(outputs)
        self._core, self._streams, self._event, self._future = streams.core, streams, event, future

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Given a timeout, this thread waits too, and so learns of a failure."""
        self._streams.wait_for(self._event)
        if timeout and timeout > timedelta(0):
            deadline = time.monotonic() + timeout.total_seconds()
            while not self._event.query() and not self._core.error():
                if time.monotonic() > deadline:
                    raise still_running(timeout)
                time.sleep(POLL_SECONDS)
            if self._core.error():
                # This raises the error, and lets the streams go on.
                self._core.finish()
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def get_future(self) -> Any:
        return self._future
