"""Refused arguments and faults in the NumPy API."""

import pickle
import threading

import numpy as np
import pytest
import tutti_ccl
from jobs import ranks
from tutti_ccl import AbortedError, InvalidArgumentError, MismatchError, PeerLostError, PremulSum, TimedOutError


@ranks(2)
def test_bad_arguments_are_refused_before_anything_is_sent(comm):
    x, pairs = np.ones(4), np.zeros(4, tutti_ccl.located("f8"))
    frozen = np.ones(4)
    frozen.flags.writeable = False
    refusals = [
        ("output is read-only", lambda: comm.allreduce(x, frozen)),
        ("data is read-only", lambda: comm.receive(b"abc")),
        ("input holds f64, but output holds another type, i64", lambda: comm.allreduce(x, np.ones(4, "i8"))),
        ("another type", lambda: comm.broadcast(np.zeros(1, "S4"), np.zeros(1, "U1"))),
        ("output has 5 elements, but allreduce on 2 ranks needs 4", lambda: comm.allreduce(x, np.ones(5))),
        ("output has 7 elements, but allgather on 2 ranks needs 8", lambda: comm.allgather(x, np.ones(7))),
        ("2 ranks cannot share", lambda: comm.alltoall(x[:3], np.ones(3))),
        ("different shapes", lambda: comm.allreduce(np.ones((2, 3)), np.ones((3, 2)))),
        ("output is an expanded array", lambda: comm.allreduce(x, np.lib.stride_tricks.as_strided(x, [4], [0]))),
        ("overlap", lambda: comm.allreduce(x[:3], x[1:])),
        ("overlap", lambda: comm.sendrecv(x, 1, x, 1)),
        ("holds Python objects", lambda: comm.broadcast(np.array([None]), np.array([None]))),
        ("holds Python objects", lambda: comm.send(np.zeros(1, "i4,O"), 1)),
        ("input is neither a buffer nor a DLPack array", lambda: comm.allreduce([1.0], x)),
        ("output is None", lambda: comm.allreduce(x)),
        ("op is 'mean', but must be", lambda: comm.allreduce(x, x, "mean")),
        ("op max is not defined for complex", lambda: comm.allreduce(1j, op="max")),
        ("op average is not defined for bool", lambda: comm.allreduce(True, op="average")),
        ("op sum is not defined for 4-byte", lambda: comm.allreduce(*[np.ones(1, ">f4")] * 2)),
        ("op sum is not defined for located", lambda: comm.allreduce(pairs, pairs)),
        ("located", lambda: comm.allreduce(x, x, "minloc")),
        ("xor", lambda: comm.allreduce(x, x, "xor")),
        ("cannot multiply i64", lambda: comm.allreduce(1, op=PremulSum(0.5))),
        ("64 bits", lambda: comm.allreduce(2**63)),
        ("a value and a location", lambda: comm.allreduce((1.0, -1), op="minloc")),
        ("root is 2, but there are 2 ranks", lambda: comm.broadcast(x, x, root=2)),
        ("root is -1", lambda: comm.pickled.gather(1, root=-1)),
        ("destination is rank 2", lambda: comm.send(x, 2)),
        ("source is rank 2", lambda: comm.sendrecv(x, 1, np.ones(4), 2)),
        ("tag is -1", lambda: comm.send(x, 1, -1)),
        ("must be 2 counts", lambda: comm.allgatherv(x, np.ones(8), [4, 4, 0])),
        ("must be 2 counts", lambda: comm.allgatherv(x, np.ones(8), [4, -4])),
        ("blocks reaches to 9", lambda: comm.allgatherv(x, np.ones(8), [range(4), range(5, 9)])),
        ("blocks.0. has 3", lambda: comm.allgatherv(x, np.ones(8), [3, 5])),
        ("must give the blocks", lambda: comm.allgatherv(x, np.ones(8), None)),
        ("an item for each", lambda: comm.pickled.alltoall([1])),
        ("no array has the shape", lambda: tutti_ccl.zeros((2, -1))),
        ("cannot hold Python objects", lambda: tutti_ccl.zeros(1, object)),
        ("a unique id has 128", lambda: tutti_ccl.Communicator.join(b"id", 0, 1)),
        ("intracommunicator", lambda: tutti_ccl.Communicator.from_mpi(comm)),
    ]
    # Only one rank makes them, so any that got through would upset the calls below.
    for words, call in refusals if comm.rank == 0 else []:
        with pytest.raises(InvalidArgumentError, match=words):
            call()
    assert comm.allreduce(1) == 2
    assert comm.sendrecv(b"a", 1 - comm.rank, bytearray(9), 1 - comm.rank).count == 1


def test_a_bad_setting_is_named():
    with pytest.raises(tutti_ccl.SettingError, match="timeout.*soon"):
        tutti_ccl.Communicator.from_env(timeout="soon")


@ranks(2)
def test_a_mismatch_shows_both_calls(comm):
    with pytest.raises(MismatchError) as caught:
        comm.allreduce([1, 1.0][comm.rank])
    assert "i64" in str(caught.value) and "f64" in str(caught.value)
    assert str(comm.error()) == str(caught.value)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.rank, str(copy)) == (MismatchError, caught.value.rank, str(caught.value))


@pytest.mark.parametrize("way", ["shrink", "recover"])
@ranks(3)
def test_survivors_name_a_dead_rank_and_go_on(comm, place, way):
    place.meet("joined")
    if comm.rank == 0:
        place.die()
    with pytest.raises(PeerLostError, match="rank 0") as caught:
        comm.start.allreduce(x := np.ones(3), x).wait()
    assert caught.value.rank == 0
    rest, former = (comm.shrink([0]), [1, 2]) if way == "shrink" else comm.recover()
    assert rest.allgather(comm.rank) == former == [1, 2]


@ranks(2)
def test_a_timeout_names_the_late_rank(comm, place):
    with tutti_ccl.Communicator.from_env(timeout=3) as hasty:
        if comm.rank == 0:
            with pytest.raises(TimedOutError, match="rank 1") as caught:
                hasty.barrier()
            assert caught.value.rank == 1
        place.meet("timed out")


@ranks(2)
def test_other_threads_run_during_a_wait_and_can_abort_it(comm, place):
    if comm.rank == 0:
        threading.Timer(0.2, comm.abort).start()
        with pytest.raises(AbortedError):
            comm.barrier()
    place.meet("aborted")
