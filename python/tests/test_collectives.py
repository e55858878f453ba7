"""Results of the NumPy API, against NumPy's own."""

import array
import ctypes
import gc
import os
import weakref
from functools import reduce

import numpy as np
import pytest
import tutti_ccl
from jobs import ranks
from numpy.testing import assert_array_equal as same
from tutti_ccl import ANY, PremulSum, Status

INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
FLOATS = ["f2", "f4", "f8"]
MOVED = [*INTEGERS, *FLOATS, "?", "c8", "c16", ">i4", "g", "S3", "U2", "i2,f8", tutti_ccl.located("f4")]
OPS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def data(rank, count=6, dtype="f8"):
    numbers = np.random.default_rng(rank).integers(0, 4, (2, count))
    kind = np.dtype(dtype).kind
    return (numbers[0] + 1j * numbers[1] if kind == "c" else numbers[0] % 2 if kind == "b" else numbers[0]).astype(
        dtype
    )


def everyone(comm, *arguments):
    return [data(rank, *arguments) for rank in range(comm.size)]


def check_reductions(comm, dtype, op, function):
    count, rank = 4 * comm.size, comm.rank
    inputs = everyone(comm, count, dtype)
    mine, total, output = data(rank, count, dtype), reduce(function, inputs), np.zeros(count, dtype)
    comm.allreduce(mine, output, op)
    same(output, total)
    comm.reduce(mine, at_root := np.zeros_like(mine) if rank == 1 else None, op, root=1)
    same(at_root, total if rank == 1 else None)
    comm.reduce_scatter(mine, output[:4], op)
    same(output[:4], total[4 * rank :][:4])
    comm.scan(mine, output, op)
    same(output, reduce(function, inputs[: rank + 1]))
    comm.exclusive_scan(mine, output if rank else None, op)
    same(output, reduce(function, inputs[: rank or 1]))
    same(mine, inputs[rank])
    comm.allreduce(mine, mine, op)
    same(mine, total)


@ranks(3)
def test_every_reduction_of_every_type(comm):
    for dtypes, ops in [(INTEGERS + ["?"], OPS | BITWISE), (FLOATS, OPS), (["c8", "c16"], {"sum": np.add})]:
        for dtype in dtypes:
            for op, function in ops.items():
                check_reductions(comm, dtype, op, function)


@ranks(4, hosts=2)
def test_across_hosts(comm):
    check_reductions(comm, "f4", "sum", np.add)
    comm.allreduce(large := data(comm.rank, 300_001, "c8"), large)
    same(large, sum(everyone(comm, 300_001, "c8")))


@ranks(2)
def test_average_and_premultiplied_sum(comm):
    for dtype in [*FLOATS, "c8"]:
        first, second = everyone(comm, 6, dtype)
        comm.allreduce(data(comm.rank, 6, dtype), output := np.empty_like(first), "average")
        same(output, (first + second) / 2)
        comm.allreduce(data(comm.rank, 6, dtype), output, PremulSum([0.5, -2][comm.rank]))
        same(output, first / 2 - 2 * second)
    assert comm.allreduce(np.int8(3), op=PremulSum([-5, 2][comm.rank])) == -9


@ranks(3)
def test_any_type_is_moved(comm):
    rank, size = comm.rank, comm.size
    for dtype in MOVED:
        for count in 0, 2:
            inputs = everyone(comm, count * size, dtype)
            mine, whole = inputs[rank], np.concatenate(inputs).astype(dtype)
            own = slice(count * rank, count * (rank + 1))
            comm.broadcast(mine if rank == 2 else None, output := np.zeros_like(mine), root=2)
            same(output, inputs[2])
            comm.alltoall(mine, output)
            same(output, np.concatenate([it[own] for it in inputs]))
            comm.scatter(mine, output[own], root=1)
            same(output[own], inputs[1][own])
            comm.allgather(mine, output := np.zeros_like(whole))
            same(output, whole)
            comm.gather(mine, output := np.zeros_like(whole), root=1)
            same(output, whole if rank == 1 else np.zeros_like(whole))


@ranks(3)
def test_blocks_in_place(comm):
    whole = np.zeros((3, 6))
    whole[comm.rank] = data(comm.rank)
    comm.allgather(whole[comm.rank], whole)
    same(whole, everyone(comm))
    comm.reduce_scatter(whole, whole[comm.rank])
    same(whole[comm.rank], 3 * data(comm.rank))


@ranks(3)
def test_counts_and_ranges(comm):
    rank, counts = comm.rank, np.array([2, 0, 3])
    inputs = [data(rank, count, "c8") for rank, count in enumerate(counts)]
    whole, own = np.concatenate(inputs), inputs[rank]
    comm.allgatherv(own, output := np.zeros(5, "c8"), counts)
    same(output, whole)
    comm.gatherv(own, output := np.full(7, 9, "c8"), [range(5, 7), range(0), range(1, 4)], root=1)
    same(output, [9, *inputs[2], 9, *inputs[0]] if rank == 1 else 9)
    comm.scatterv(whole if rank == 2 else None, output := np.zeros_like(own), counts, root=2)
    same(output, own)
    comm.reduce_scatterv(whole, output, counts)
    same(output, 3 * own)
    sent = np.repeat(10 * rank + np.arange(3), [rank + to for to in range(3)])
    lengths = [source + rank for source in range(3)]
    comm.alltoallv(sent, lengths, output := np.zeros_like(sent), lengths)
    same(output, np.repeat(10 * np.arange(3) + rank, lengths))


@ranks(3)
def test_scalars(comm):
    rank = comm.rank
    for got, wanted in [
        (comm.allreduce(rank + 2**60), 3 + 3 * 2**60),
        (comm.allreduce(rank / 2, op="max"), 1.0),
        (comm.allreduce(rank * 1j), 3j),
        (comm.allreduce(rank == 1, op="or"), True),
        (comm.allreduce(np.float32(rank)), np.float32(3)),
        (comm.reduce(rank, root=2), 3 if rank == 2 else None),
        (comm.broadcast(rank, root=1), 1),
        (comm.allgather(rank * 1.5), [0.0, 1.5, 3.0]),
        (comm.gather(rank), None if rank else [0, 1, 2]),
        (comm.scan(rank + 1), [1, 3, 6][rank]),
        (comm.exclusive_scan(rank + 1), [None, 1, 3][rank]),
        (comm.allreduce(([0.5, -1.0, -1.0][rank], rank), op="minloc"), (-1.0, 1)),
    ]:
        assert (got, type(got)) == (wanted, type(wanted))


@ranks(3)
def test_extremes_with_their_location(comm):
    for dtype in INTEGERS + FLOATS:
        values = np.array(everyone(comm, 20, dtype))
        for op, place in [("minloc", values.argmin(0)), ("maxloc", values.argmax(0))]:
            pairs = np.zeros(20, tutti_ccl.located(dtype))
            pairs["value"], pairs["location"] = values[comm.rank], comm.rank
            comm.allreduce(pairs, pairs, op)
            same(pairs["location"], place)
            same(pairs["value"], values[place, range(20)])


class OnlyDlpack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


@ranks(2)
def test_any_buffer_or_dlpack_array_is_written_in_place(comm):
    unaligned = np.frombuffer(bytearray(25), "f8", offset=1)
    unaligned[:] = 1, 2, 3
    for it in bytearray([1, 2, 3]), array.array("d", [1, 2, 3]), (ctypes.c_long * 3)(1, 2, 3), unaligned:
        comm.allreduce(it, it)
        assert list(it) == [2, 4, 6]
    comm.allreduce(np.float64(2), without_axes := np.zeros(()))
    assert without_axes == 4
    for dtype in [*INTEGERS, *FLOATS, "?", "c8", "c16"]:
        comm.allreduce(data(comm.rank, 6, dtype), OnlyDlpack((output := np.zeros(7, dtype))[1:]))
        same(output[1:], np.add(*everyone(comm, 6, dtype)))


@ranks(2, copy="direct")
def test_shareable_arrays(comm):
    shared = tutti_ccl.zeros((300, 1000), "f4")
    assert (shared.shape, shared.dtype, shared.any()) == ((300, 1000), "f4", False)
    row = shared[7:]
    del shared
    row += data(comm.rank, 1000, "f4")
    comm.allreduce(row, output := np.empty_like(row))
    same(output, np.broadcast_to(sum(everyone(comm, 1000, "f4")), row.shape))
    assert tutti_ccl.zeros(0).shape == (0,)
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "tutti-buffers" in line]
    assert any(int(start, 16) <= row.ctypes.data < int(end, 16) for start, end in spans)


@ranks(3)
def test_shift_with_no_peer_at_the_edges(comm):
    below, above = [None, 0, 1][comm.rank], [1, 2, None][comm.rank]
    status = comm.sendrecv(data(comm.rank, 100_000), above, halo := np.full(100_000, -1.0), below, tag=4)
    same(halo, -1 if below is None else data(below, 100_000))
    assert status == (None if below is None else Status(below, 4, 100_000))
    assert comm.send(None, None) is comm.receive(None, None) is comm.start.send(None, None).wait() is None


@ranks(3)
def test_wildcards_and_short_messages(comm):
    if comm.rank:
        return comm.send(data(comm.rank, comm.rank, "c16"), 0, tag=10 + comm.rank)
    for _ in range(2):
        status = comm.receive(room := np.zeros(5, "c16"), ANY, ANY)
        assert status == Status(status.source, 10 + status.source, status.source)
        same(room[: status.count], data(status.source, status.count, "c16"))


@ranks(2)
def test_background_calls_move_unattended_and_keep_their_arrays(comm, place):
    input, output = data(comm.rank, 500_000), np.zeros(500_000)
    alive = weakref.ref(input)
    if comm.rank == 0:
        comm.start.allreduce(input, output)
        del input
        gc.collect()
        assert alive() is not None
        place.tell("started")
        place.hear("done")
    else:
        place.hear("started")
        comm.allreduce(input, output)
        place.tell("done")
        del input
    comm.start.barrier().wait()
    same(output, sum(everyone(comm, 500_000)))
    assert alive() is None


@ranks(2)
def test_polling_a_request(comm, place):
    if comm.rank:
        place.hear("posted")
        return comm.send(b"tutti", 0)
    request = comm.start.receive(room := bytearray(8))
    assert not request.test() and not request.test(0.01)
    place.tell("posted")
    while not request.test():
        pass
    room.extend(b"!")
    assert (request.wait(), room) == (Status(1, 0, 5), b"tutti\0\0\0!")


@ranks(3)
def test_pickled_objects(comm):
    rank, values = comm.rank, [{"rank": rank, "text": "x" * 40_000 * rank} for rank in range(3)]
    assert comm.pickled.broadcast(values[rank], root=2) == values[2]
    assert comm.pickled.allgather(values[rank]) == values
    assert comm.pickled.gather(values[rank], root=1) == (values if rank == 1 else None)
    assert comm.pickled.scatter(values if rank == 1 else None, root=1) == values[rank]
    assert comm.pickled.alltoall([(rank, it) for it in values]) == [(source, values[rank]) for source in range(3)]
    if rank:
        comm.pickled.send(values[rank], 0, tag=rank)
    else:
        assert sorted((comm.pickled.receive() for _ in range(2)), key=str) == values[1:]


@ranks(4)
def test_split(comm):
    part = comm.split(None if comm.rank == 3 else comm.rank % 2, key=-comm.rank)
    assert (part and part.allgather(comm.rank)) == [[2, 0], [1], [2, 0], None][comm.rank]


@ranks(2)
def test_join_by_id(comm):
    id = comm.pickled.broadcast(None if comm.rank else tutti_ccl.generate_id())
    with tutti_ccl.Communicator.join(id, 1 - comm.rank, 2, single_copy=False) as reversed:
        assert reversed.allgather(comm.rank) == [1, 0]
    with pytest.raises(tutti_ccl.UsageError, match="closed"):
        reversed.barrier()


def test_a_lone_program_is_one_rank():
    with tutti_ccl.Communicator.from_env() as comm:
        assert (comm.rank, comm.size, comm.allreduce(2.5)) == (0, 1, 2.5)
        comm.sendrecv(b"ab", 0, room := bytearray(2), 0)
        assert room == b"ab"


@ranks(2)
def test_a_group_makes_its_calls_together_and_in_order(comm):
    peer, long = 1 - comm.rank, 1 << 20
    strided, received = np.ones(6)[::2], np.zeros(long + 1)
    with comm.group() as calls:
        calls.send(np.full(long, float(comm.rank)), peer, tag=4)
        calls.allreduce(strided, strided)
        calls.allreduce(strided, strided)
        calls.receive(received)
    assert (strided == 4).all() and (received[:long] == peer).all()
    assert calls.statuses == [tutti_ccl.Status(peer, 4, long)]
    with pytest.raises(tutti_ccl.UsageError, match="within its `with` block"):
        calls.barrier()


@pytest.mark.parametrize("step", [1, 2])
@ranks(2)
def test_a_group_refuses_a_message_that_races_with_another_call(comm, step):
    peer, both = 1 - comm.rank, np.ones(4 * step)
    x, y = both[::step], np.zeros(4)
    for racing in [
        lambda calls: (calls.allreduce(y, x), calls.send(x, peer)),
        lambda calls: (calls.receive(x, peer), calls.allreduce(x, y)),
        lambda calls: (calls.send(x, peer), calls.receive(x, peer)),
    ]:
        with pytest.raises(tutti_ccl.InvalidArgumentError, match="calls 0 and 1 share memory"), comm.group() as calls:
            racing(calls)
    received = both[1::2] if step == 2 else np.zeros(4)
    with comm.group() as calls:
        calls.send(x, peer)
        calls.allreduce(x, y)
        calls.receive(received, peer)
    assert (y == 2).all() and (received == 1).all()


@ranks(2)
def test_a_group_with_a_wrong_call_makes_none(comm):
    x = np.ones(1)
    if comm.rank == 0:
        with pytest.raises(tutti_ccl.InvalidArgumentError, match="rank 2"), comm.group() as calls:
            calls.allreduce(x, x)
            calls.send(np.ones(1), 2)
    assert comm.allreduce(1) == 2 and x == 1


@ranks(3)
def test_a_communicator_grows_by_ranks_that_join(comm):
    id = comm.pickled.broadcast(tutti_ccl.generate_id() if comm.rank == 1 else None, root=1)
    if pair := comm.split(0 if comm.rank < 2 else None):
        with pytest.raises(tutti_ccl.InvalidArgumentError, match="more than the present 2"):
            pair.grow(2, id)
        with pytest.raises(tutti_ccl.UsageError, match="exactly one id"):
            pair.grow(3)
        grown = pair.grow(3, id if comm.rank == 1 else None)
    else:
        grown = tutti_ccl.Communicator.join(id, 2, 3)
    assert grown.pickled.allgather(comm.rank) == [0, 1, 2]


@ranks(3, hosts=3)
def test_a_new_rank_takes_the_place_of_one_that_has_died(comm, place):
    id = comm.pickled.broadcast(tutti_ccl.generate_id() if comm.rank == 0 else None)
    place.meet("has id")
    if comm.rank == 1:
        # The child stands for a process that a scheduler starts on another host.
        if os.fork():
            place.die()
        with tutti_ccl.Communicator.join(id, 2, 3, host_id="new") as whole:
            assert whole.pickled.broadcast(None) == "state"
            whole.barrier()
        os._exit(0)
    with pytest.raises(tutti_ccl.PeerLostError, match="rank 1 has died"):
        while True:
            comm.barrier()
    rest, _ = comm.recover()
    whole = rest.grow(3, id)
    assert whole.pickled.broadcast("state") == "state"
    whole.barrier()
