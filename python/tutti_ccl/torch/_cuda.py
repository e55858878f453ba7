"""Collectives of CUDA tensors. As with NCCL they are queued on a stream, and waiting makes another stream wait."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from tutti_ccl import _native
from tutti_ccl.torch._batch import Batch
from tutti_ccl.torch._work import Work, still_running

_cuda: Any = torch.cuda
POLL_SECONDS = 0.0005


class Streams:
    """A group's GPU, which is that of its first CUDA tensor. Making this is a collective."""

    def __init__(self, core: _native.Communicator, device: torch.device) -> None:
        core.attach(device.index)
        self._core, self._device, self._side = core, device, _cuda.Stream(device)

    def run(self, batch: Batch) -> None:
        """Queues the calls on the current stream."""
        self._core.enqueue(batch.calls, [_cuda.current_stream(self._device).cuda_stream])
        if batch.copies:
            batch.copy_back()

    def start(self, batch: Batch, outputs: Sequence[Tensor]) -> Work:
        """Queues them on the group's own stream, after all that is on the current one."""
        self._side.wait_stream(_cuda.current_stream(self._device))
        # The allocator must not give their memory to the current stream while this one needs it.
        for tensor in [*batch.on_device, *(tensor for tensor, _ in batch.copies)]:
            tensor.record_stream(self._side)
        with _cuda.stream(self._side):
            self.run(batch)
            # Completing a future records the current stream, for those who wait on it.
            future: Any = torch.futures.Future(devices=[self._device])
            future.set_result(list(outputs))
            return StreamWork(outputs, self._core, self._device, self._side.record_event(), future)


class StreamWork(Work):
    """Work that ends at an event."""

    def __init__(
        self, outputs: Sequence[Tensor], core: _native.Communicator, device: torch.device, event: Any, future: Any
    ) -> None:
        super().__init__(outputs)
        self._core, self._device, self._event, self._future = core, device, event, future

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Given a timeout, this thread waits too, and so learns of a failure."""
        _cuda.current_stream(self._device).wait_event(self._event)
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
