"""Calls that move in the background."""

from dataclasses import dataclass

from tutti_ccl import _native
from tutti_ccl._calls import Array, Blocks, Calls, Op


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
    ) -> Request:
        return self._messages([self._core.collective(collective, input, output, op, root, input_blocks, output_blocks)])

    def _messages(self, calls: list[_native.Call]) -> Request:
        return Request(self._core.start(calls))
