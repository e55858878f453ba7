"""Calls that do not wait one by one: those in the background, and those of a group."""

from dataclasses import dataclass
from typing import Self

from tutti_ccl import _native
from tutti_ccl._calls import Array, Blocks, Calls, Compression, Op, outside_group


@dataclass(frozen=True, slots=True)
class Status:
    """What a receive got."""

    source: int
    """The sender."""
    tag: int
    """The message's tag."""
    count: int
    """How many elements came."""


class Request:
    """A call that has been started. Leave its arrays alone until it is complete; dropping it does not cancel it."""

    def __init__(self, request: _native.Request) -> None:
        self._request = request

    def wait(self) -> Status | None:
        """Waits until the call is complete, and returns the status of a receive. Ctrl-C leaves the call running."""
        self._request.wait(None, is_interruptible=True)
        received = self._request.result()
        return Status(*received) if received else None

    def test(self, timeout: float = 0) -> bool:
        """Whether the call is complete within `timeout` seconds. Like `wait`, it raises if the call has failed."""
        if not self._request.wait(timeout, is_interruptible=True):
            return False
        self._request.result()
        return True


class Background(Calls[Request, Request]):
    """A communicator's calls, each returning a `Request` at once."""

    def __init__(self, core: _native.Communicator) -> None:
        self._core = core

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
    ) -> Request:
        return self._messages(
            [
                self._core.collective(
                    collective, input, output, op, root, input_blocks, output_blocks, compression, residual
                )
            ]
        )

    def _messages(self, calls: list[_native.Call]) -> Request:
        return Request(_native.Request(self._core, calls))


class Group(Calls[None, None]):
    """Collects calls, and makes them all when its `with` block ends. After an exception in the block it makes none."""

    statuses: list[Status]
    """After the block: what each receive got, in the order of the calls."""

    def __init__(self, core: _native.Communicator) -> None:
        self._core = core
        self._calls: list[_native.Call] | None = None
        self.statuses = []

    def __enter__(self) -> Self:
        self._calls = []
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        calls, self._calls = self._calls, None
        if kind is None and calls:
            self.statuses = [Status(*received) for received in self._core.run_group(calls) if received]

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
        self._messages(
            [
                self._core.collective(
                    collective, input, output, op, root, input_blocks, output_blocks, compression, residual
                )
            ]
        )

    def _messages(self, calls: list[_native.Call]) -> None:
        if self._calls is None:
            raise outside_group()
        self._calls += calls
