"""Runs a script's checks on two processes, and prints how each went."""

import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

LIMIT_SECONDS = 50


class Rank:
    """One of the two processes. They have `folder` in common."""

    def __init__(self, number: int, folder: Path) -> None:
        self.number = number
        self.other = 1 - number
        self.folder = folder
        self.failures = 0

    def check(self, body: Callable[[], str | None]) -> None:
        """Runs one check. The next ones run even if it fails."""
        start = time.monotonic()
        try:
            note = body()
        except (AssertionError, RuntimeError, ValueError, TypeError, AttributeError):
            self.failures += 1
            print(f"FAILED {body.__name__} on rank {self.number}\n{traceback.format_exc()}", flush=True)
        else:
            if self.number == 0:
                print(f"passed {body.__name__} in {time.monotonic() - start:.2f} s {note or ''}", flush=True)

    def share(self, name: str, make: Callable[[], bytes]) -> bytes:
        """What `make` gives on rank 0."""
        file = self.folder / name
        if self.number == 0:
            file.with_suffix(".part").write_bytes(make())
            file.with_suffix(".part").rename(file)
        while not file.exists():
            time.sleep(0.01)
        return file.read_bytes()

    def survive(self, wait_for_error: Callable[[], str]) -> str:
        """Kills rank 1 while rank 0 waits for it, and checks the text of the error that rank 0 gets."""
        death = self.folder / "death"
        if self.number == 1:
            time.sleep(0.5)
            if self.failures:
                os._exit(1)
            death.write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        text = wait_for_error()
        assert "rank 1" in text, text
        return f"(the error came {time.monotonic() - float(death.read_text()):.2f} s after the death)"


def main(checks: Callable[[Rank], None]) -> None:
    """Starts the two ranks, or is one. The last of `checks` must be one that calls `Rank.survive`."""
    if "libtutti_nccl.so" not in Path("/proc/self/maps").read_text():
        sys.exit(f"run this as: tutti run --as-nccl python {sys.argv[0]}")
    if len(sys.argv) == 3:
        faulthandler.dump_traceback_later(LIMIT_SECONDS, exit=True)
        rank = Rank(int(sys.argv[1]), Path(sys.argv[2]))
        checks(rank)
        sys.exit(min(rank.failures, 1))
    with tempfile.TemporaryDirectory() as folder:
        ranks = [subprocess.Popen([sys.executable, sys.argv[0], number, folder]) for number in "01"]
        statuses = [rank.wait() for rank in ranks]
    if statuses != [0, -signal.SIGKILL]:
        sys.exit(f"FAILED: the ranks ended with {statuses}")
    print("all passed")
