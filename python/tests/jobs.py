"""Runs tests on several ranks. They are forked, so that PyTorch is imported once."""

import contextlib
import faulthandler
import functools
import inspect
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import tutti_ccl

LIMIT = 240
BIN = Path(sys.executable).parent
PACKAGE = Path(__file__).parents[1]


class Place:
    """A rank's place in its job, and a way to signal the others that does not use Tutti."""

    def __init__(self, rank, size, folder):
        self.rank, self.size, self.folder = rank, size, Path(folder)

    def tell(self, event):
        (self.folder / event).touch()

    def knows(self, event):
        return (self.folder / event).exists()

    def hear(self, event):
        while not self.knows(event):
            time.sleep(0.005)

    def meet(self, event):
        self.tell(f"{event}.{self.rank}")
        for rank in range(self.size):
            self.hear(f"{event}.{rank}")

    def die(self):
        self.tell(f"killed.{self.rank}")
        os.kill(os.getpid(), signal.SIGKILL)


def fork(size, body, hosts=1):
    """Runs `body(place)` on `size` processes, and fails with what went wrong on them."""
    secret = secrets.token_hex()

    def main(place):
        os.environ.update(TUTTI_RANK=str(place.rank), TUTTI_WORLD_SIZE=str(size), TUTTI_SECRET=secret)
        os.environ["TUTTI_HOST_ID"] = str(place.rank * hosts // size)
        faulthandler.register(signal.SIGTERM, sys.__stderr__, chain=True)
        try:
            body(place)
        except BaseException:  # noqa: BLE001
            (place.folder / f"failure.{place.rank}").write_text(f"rank {place.rank}: {traceback.format_exc()}")
            os._exit(1)

    with tempfile.TemporaryDirectory() as folder:
        places = [Place(rank, size, folder) for rank in range(size)]
        processes = [multiprocessing.get_context("fork").Process(target=main, args=[place]) for place in places]
        for process in processes:
            process.start()
        expected = lambda place: -signal.SIGKILL if place.knows(f"killed.{place.rank}") else 0
        deadline = time.monotonic() + LIMIT
        while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
            if any(it.exitcode not in (None, expected(place)) for it, place in zip(processes, places)):
                deadline = min(deadline, time.monotonic() + 1)
            time.sleep(0.005)
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.terminate()
            process.join()
        if codes != [expected(place) for place in places]:
            failures = [file.read_text() for file in sorted(Path(folder).glob("failure.*"))]
            pytest.fail("\n".join([f"the ranks ended with {codes}", *failures]), pytrace=False)


def on_ranks(size, hosts, context, fields):
    """Makes a test whose arguments named in `fields` come from `context(place)`, and the others from pytest."""

    def decorate(function):
        signature = inspect.signature(function)

        def body(place, fixtures):
            with context(place) as values:
                given = dict(zip(fields, values), place=place)
                function(**{name: given[name] for name in signature.parameters if name in given}, **fixtures)

        @functools.wraps(function)
        def test(**fixtures):
            fork(size, lambda place: body(place, fixtures), hosts)

        others = [it for name, it in signature.parameters.items() if name not in (*fields, "place")]
        test.__signature__ = signature.replace(parameters=others)
        return test

    return decorate


def ranks(size, hosts=1, **settings):
    """Runs a test on each rank of a communicator, `comm`."""

    @contextlib.contextmanager
    def joined(place):
        with tutti_ccl.Communicator.from_env(**settings) as comm:
            yield [comm]

    return on_ranks(size, hosts, joined, ["comm"])


def run(*command, check=True, **variables):
    """Runs a program, and returns all that it printed."""
    command = [str(word) for word in command]
    environment = os.environ | variables
    done = subprocess.run(
        command,
        env=environment,
        timeout=LIMIT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    assert (done.returncode == 0) == check, done.stdout
    return done.stdout
