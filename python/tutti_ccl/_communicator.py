"""A rank's way into a job."""

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import numpy as np

from tutti_ccl import _leaving, _native, _scalars
from tutti_ccl._calls import Array, Blocks, Calls, Compression, Op
from tutti_ccl._errors import Error, InvalidArgumentError
from tutti_ccl._gpu import Gpu
from tutti_ccl._pickled import Pickled
from tutti_ccl._requests import Background, Group, Status
from tutti_ccl._stragglers import Straggler, ranking


def generate_id(**settings: object) -> bytes:
    """A new unique id for `Communicator.join`. Until it is used, this process listens for its ranks.

    It is a secret: whoever has it can join, with TUTTI_SECRET too if this process has that. It serves once.
    """
    return _native.generate_id(_spelled(settings))


def _spelled(settings: dict[str, object]) -> dict[str, str]:
    return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in settings.items()}


class Communicator(Calls[Any, Status | None]):
    """One rank's membership in a set of ranks that communicate.

    Its calls block, and let other threads run meanwhile. Signal handlers run between calls. A second Ctrl-C ends a
    call that hangs, and aborts the communicator.

    Where `output` is optional, a call also takes a number as `input` and returns the result. With "minloc" and
    "maxloc" it takes a tuple of a number and its location. All ranks must give the same type of number.

    Keyword arguments called `settings` override the TUTTI_* variables, as in `timeout=30`.
    """

    rank: int
    """This rank's number, from 0."""
    size: int
    """How many ranks there are."""
    start: Background
    """The same calls in the background: `comm.start.allreduce(x, y)` returns a `Request`."""
    pickled: Pickled
    """Calls that carry any Python object: `comm.pickled.broadcast(config)`."""

    def __init__(self, core: _native.Communicator) -> None:
        """Private: use `from_env`, `from_mpi` or `join`."""
        self._core, self.rank, self.size = core, core.rank, core.size
        self.start, self.pickled = Background(core), Pickled(core)
        _leaving.watch_exit()

    @classmethod
    def from_env(cls, **settings: object) -> Self:
        """Joins the job that `tutti run`, torchrun, MPI or Slurm started. A lone program is a job of one rank."""
        return cls(_native.Communicator.from_env(_spelled(settings)))

    @classmethod
    def join(cls, id: bytes, rank: int, size: int, /, **settings: object) -> Self:
        """Joins as `rank` of `size`, and waits for the others. One of them makes `id` with `generate_id`."""
        return cls(_native.Communicator.join(id, rank, size, _spelled(settings)))

    @classmethod
    def from_mpi(cls, comm: Any, /, **settings: object) -> Self:
        """A communicator with the ranks of mpi4py's `comm`, all of which must call this. MPI carries only the id."""
        if not hasattr(comm, "Is_inter") or not comm or comm.Is_inter():
            raise InvalidArgumentError(f"from_mpi needs an mpi4py intracommunicator, not {comm!r}")
        try:
            id: bytes | Error | None = generate_id(**settings) if comm.rank == 0 else None
        except Error as error:
            id = type(error)(f"rank 0: {error}", 0)
        id = comm.bcast(id)
        if isinstance(id, Error):
            raise id
        assert id is not None
        return cls.join(id, comm.rank, comm.size, **settings)

    def alltoall_counted(self, input: Array, counts: Iterable[int]) -> tuple[Any, list[int]]:
        """An `alltoallv` in which only the senders know the counts, as when tokens go to their experts.

        `counts` says how many rows of `input` go to each rank. It returns the rows that have come, as a new NumPy
        array, and how many are from each rank.
        """
        rows = np.atleast_1d(input)
        try:
            sent = [operator.index(count) for count in counts]
        except TypeError as error:
            raise InvalidArgumentError(f"counts must be whole numbers: {error}") from None
        if min(sent, default=0) < 0 or sum(sent) != len(rows):
            raise InvalidArgumentError(f"counts are {sent}, but input has {len(rows)} rows")
        output, received = self._core.alltoall_counted(rows, len(rows), sent, partial(np.empty, dtype=rows.dtype))
        return output.reshape(sum(received), *rows.shape[1:]), received

    def split(self, color: int | None, key: int = 0) -> Self | None:
        """A communicator of the ranks that give the same `color`, ordered by `key` and then by their rank here.

        Every rank must call it; one that gives no colour gets no communicator.
        """
        core = self._core.split(color, key)
        return None if core is None else type(self)(core)

    def shrink(self, excluded: Iterable[int]) -> Self:
        """A communicator without the ranks in `excluded`. All others call it with the same list, even after a fault."""
        return type(self)(self._core.shrink(list(excluded)))

    def recover(self) -> tuple[Self, list[int]]:
        """After a fault, a communicator of the survivors, who agree on who they are; and each one's rank here."""
        core, former = self._core.recover()
        return type(self)(core), former

    def grow(self, size: int, id: bytes | None = None) -> Self:
        """A communicator of `size` ranks, in which those of this one keep their numbers.

        Every rank must call it. At least one gives the `id`, from `generate_id`, with which the new ranks `join`.
        """
        return type(self)(self._core.grow(size, id))

    def group(self) -> Group:
        """Calls that are made together at the end of `with comm.group() as calls:`, so that none waits for another."""
        return Group(self._core)

    def attach(self, ordinal: int | None = None) -> Gpu:
        """Gives this rank a GPU, by default the current one, for calls on its arrays. Every rank must call it, once."""
        self._core.attach(ordinal)
        _leaving.with_gpus.add(self._core)
        return Gpu(self._core)

    def set_name(self, name: str) -> None:
        """Gives the communicator a name, which this rank's errors, its metrics and `tutti status` use."""
        self._core.set_name(name)

    def stragglers(self) -> list[Straggler]:
        """The ranks, by how long each has kept others waiting in any communicator of the job. Slow ranks come first.

        It is not a collective. It asks one rank on each host, so in a large job call it on one rank only. The ranks of
        a host that does not answer are left out.
        """
        return ranking(self._core)

    def abort(self) -> None:
        """Fails this communicator's calls, present and future, and those of other ranks that need this one."""
        self._core.abort()

    def error(self) -> Error | None:
        """Why this communicator has failed, if it has."""
        return self._core.error()

    def close(self) -> None:
        """Cancels the open receives, delivers the sends and collectives that were started, and leaves.

        Calls that are queued on a GPU are finished first, and their failure is raised unless it is known already.
        """
        _leaving.close(self._core)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, *_: object) -> None:
        if kind is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            # The others may never make the calls that this rank's GPU is waiting for.
            self._core.close(_leaving.PROMPT_SECONDS, False)

    def __repr__(self) -> str:
        return f"<tutti_ccl.Communicator: rank {self.rank} of {self.size}>"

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
    ) -> Any:
        core = self._core
        if output is None and isinstance(input, _scalars.TYPES) and collective in _scalars.COLLECTIVES:
            if compression is not None or residual is not None:
                raise InvalidArgumentError("compression is for arrays, but the input is a single number")
            return _scalars.run(core, collective, input, op, root)
        return core.run(
            core.collective(collective, input, output, op, root, input_blocks, output_blocks, compression, residual)
        )

    def _messages(self, calls: list[_native.Call]) -> Status | None:
        received = self._core.run_all(calls)
        return Status(*received) if received else None
