"""`monitored_barrier`, in which rank 0 reports the ranks that did not come. Its errors have Gloo's wording."""

import time

from tutti_ccl import _native
from tutti_ccl._errors import Error, TimedOutError

# Above all of PyTorch's tags.
TAG = 1 << 31


def barrier(core: _native.Communicator, timeout: float, groups_timeout: float, names_all: bool) -> None:
    """Waits until rank 0 has heard from every rank. A failure ends the communicator."""
    if core.rank == 0:
        return core.uninterrupted(lambda: _monitor(core, timeout, names_all))
    try:
        # Rank 0 may come late, and then waits for as long as `timeout` itself.
        calls = [_native.Call.send(b"", 0, TAG), _native.Call.receive(bytearray(), 0, TAG, True)]
        core.run_all(calls, groups_timeout + timeout)
    except Error as error:
        reached = f"Rank {core.rank} successfully reached monitoredBarrier"
        failure = f"{reached}, but received errors while waiting for send/recv from rank 0: {error}"
        raise type(error)(failure, error.rank) from None


def _monitor(core: _native.Communicator, timeout: float, names_all: bool) -> None:
    deadline, peers = time.monotonic() + timeout, range(1, core.size)
    if peers and timeout <= 0:
        core.cancel()
        raise TimedOutError("Rank 0 timed out in monitoredBarrier after 0 ms", 0)
    arrivals = {peer: _native.Request(core, [_native.Call.receive(bytearray(), peer, TAG, True)]) for peer in peers}
    late, cause = [], None
    for peer, arrival in arrivals.items():
        try:
            if not arrival.wait(max(deadline - time.monotonic(), 0)):
                late.append(peer)
            arrival.result()
        except Error as error:
            late.append(peer)
            cause = error
    if not late:
        core.run_all([_native.Call.send(b"", peer, TAG) for peer in peers])
        return
    core.cancel()
    first = cause.rank if cause and cause.rank in late else late[0]
    who = f"Ranks {', '.join(map(str, late))}" if names_all else f"Rank {first}"
    failure = f"{who} failed to pass monitoredBarrier in {timeout * 1000:.0f} ms"
    raise type(cause)(f"{failure}: {cause}", first) if cause else TimedOutError(failure, first)
