"""What asynchronous calls return."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tutti_ccl import _native
from tutti_ccl._errors import TimedOutError, UsageError
from tutti_ccl.torch import _futures
from tutti_ccl.torch._tensors import Staging


class Work(dist.Work):
    """Work that is complete already, and the base of the other kinds."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._outputs = list(outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        future: Any = torch.futures.Future(devices=_devices(self._outputs))
        future.set_result(self._outputs)
        return future

    def source_rank(self) -> int:
        raise UsageError("only a receive has a source rank")

    def _source_rank(self) -> int:
        return self.source_rank()


def still_running(timeout: timedelta) -> TimedOutError:
    """The error of a wait that had a timeout of its own."""
    return TimedOutError(f"Timed out waiting {timeout.total_seconds() * 1000:.0f}ms for work, which goes on")


def _devices(tensors: Sequence[Tensor]) -> list[Any]:
    return list({tensor.device for tensor in tensors if tensor.is_cuda})


class HostWork(Work):
    """Calls that the progress thread moves."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        request: _native.Request,
        staging: Staging,
        finish: Callable[[_native.Request], object],
        schedule: Callable[[Callable[[], None]], None],
    ) -> None:
        """`finish` waits for the request under the group's timeout, and `schedule` runs a function on a thread."""
        super().__init__(outputs)
        self._request, self._staging, self._finish, self._schedule = request, staging, finish, schedule
        self._lock = threading.Lock()
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and timeout > timedelta(0) and not self._request.wait(timeout.total_seconds()):
            raise still_running(timeout)
        self._finish(self._request)
        if self._staging.copies:
            with self._lock:
                self._staging.copy_back()
        return True

    def is_completed(self) -> bool:
        if not self._request.wait(0):
            return False
        self.exception()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> RuntimeError | None:
        try:
            if self._request.wait(0):
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def source_rank(self) -> int:
        self.wait()
        received = self._request.result()
        return super().source_rank() if received is None else received[0]

    def get_future(self) -> Any:
        with self._lock:
            if self._future is None:
                inner, self._future = _futures.pending(_devices(self._outputs))
                self._schedule(lambda: self._complete(inner))
            return self._future

    def _complete(self, future: Any) -> None:
        try:
            self.wait()
        except Exception as error:  # noqa: BLE001
            future.set_exception(error)
        else:
            future.set_result(self._outputs)


class JointWork(Work):
    """All that was started while calls were being coalesced."""

    def __init__(self, parts: list[Work]) -> None:
        super().__init__([output for part in parts for output in part._outputs])
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def get_future(self) -> Any:
        def outputs(done: Any) -> list[Tensor]:
            return [output for future in done.value() for output in future.wait()]

        return torch.futures.collect_all([part.get_future() for part in self._parts]).then(outputs)
