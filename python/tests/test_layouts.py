"""Arrays and tensors that are not contiguous, and types that only the front end can tell apart."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import ranks
from torch_jobs import data, group_of, same
from tutti_ccl import InvalidArgumentError, MismatchError


def some_view(chance, dtype):
    """An array of distinct values, and a function that makes a random view of it or of its copy."""
    shape = [chance.choice([1, 2, 3, 35]) for _ in range(chance.randint(1, 3))]
    cuts = tuple(slice(None, None, chance.choice([1, 1, 2, -1])) for _ in shape)
    order = chance.sample(range(len(shape)), len(shape))
    return (np.arange(np.prod(shape)) % 101).astype(dtype).reshape(shape), lambda it: it[cuts].transpose(order)


@ranks(2)
def test_any_view_counts_in_c_order_and_its_gaps_stay(comm):
    chance = random.Random(5)
    for dtype in ["u1", "i2", "f4", "f8", "c16"] * 40:
        whole, view = some_view(chance, dtype)
        wanted = whole.copy()
        view(wanted)[...] *= 2
        # The ranks' layouts differ.
        x = view(whole) if comm.rank else view(whole).copy(order="C")
        comm.allreduce(x, x)
        assert np.array_equal(x, view(wanted)) and (comm.rank == 0 or np.array_equal(whole, wanted))


@ranks(2)
def test_fortran_order_in_calls_that_write_only_a_part(comm):
    x = np.full((3, 2), -1, order="F")
    comm.allgatherv(np.array([comm.rank]), x, [range(4, 5), range(1, 2)])
    assert x.tolist() == [[-1, 1], [-1, -1], [0, -1]]
    status = comm.sendrecv(np.arange(6)[::2], 1 - comm.rank, x, 1 - comm.rank)
    assert status.count == 3 and x.tolist() == [[0, 2], [4, -1], [0, -1]]


@ranks(2)
def test_dates_and_unaligned_records_are_moved(comm):
    for dtype in "M8[s]", "m8[D]", "i4,M8[ns]":
        wanted = np.arange(8).astype(dtype)
        x = (np.zeros_like(wanted) if comm.rank else wanted)[::2]
        comm.broadcast(x, x)
        assert (x == wanted[::2]).all()
    x = np.frombuffer(bytearray(b"\7" * 33), "i8,i8", count=2, offset=comm.rank)
    comm.broadcast(x, x)


@pytest.mark.parametrize("types", ["c8 f4", "u1 ?", "S8 u1", "S8 S4", "i4,f4 f4,i4", ">f4 >i4", "M8[s] M8[D]"])
@pytest.mark.parametrize("as_message", [False, True])
@ranks(2)
def test_types_of_equal_bytes_are_a_mismatch(comm, types, as_message):
    x = np.zeros(32, "u1").view(types.split()[comm.rank])
    with pytest.raises(MismatchError):
        (comm.receive(x) if comm.rank else comm.send(x, 1)) if as_message else comm.broadcast(x, x)
        comm.barrier()


@group_of(2)
def test_calls_on_a_staged_tensor_follow_each_other_without_a_wait(rank, place):
    x, parts, got = torch.ones(2, 3, 2, 4).to(memory_format=torch.channels_last), [], torch.zeros(3, 2).T
    parts += [torch.zeros(2), torch.zeros(2)]
    if rank:
        place.hear("started")
    dist.all_reduce(x, async_op=True)
    dist.all_gather(parts, torch.full([2], rank + 1.0), async_op=True)
    dist.all_reduce(parts[1], async_op=True)
    dist.irecv(got, 1 - rank)
    place.tell("started")
    dist.all_reduce(x)
    same([x, *parts], [torch.full_like(x, 4), torch.full([2], 1.0), torch.full([2], 4.0)])
    dist.send(data(rank).view(2, 3), 1 - rank)
    dist.send(data(0), 1 - rank, tag=1)
    dist.recv(data(0), 1 - rank, tag=1)
    same(got, data(1 - rank).view(2, 3))


@group_of(2)
def test_a_short_message_fills_the_start_of_a_tensor(rank):
    for room in torch.full([2, 3], -1.0), torch.full([3, 2], -1.0).T:
        dist.recv(room, 0) if rank else dist.send(torch.arange(4.0), 1)
        assert rank == 0 or room.tolist() == [[0, 1, 2], [3, -1, -1]]


@group_of(2)
def test_a_freed_storage_is_refused(rank):
    for view in lambda it: it, lambda it: it[500:], lambda it: it[::2]:
        x = view(torch.ones(1000))
        x.untyped_storage().resize_(8)
        for call in dist.all_reduce, lambda it: dist.send(it, 1 - rank), lambda it: dist.all_gather([it, it], it):
            with pytest.raises(InvalidArgumentError, match="resized to 8 bytes"):
                call(x)
    dist.barrier()


@ranks(3)
def test_alltoall_counted_returns_the_rows_and_their_counts(comm):
    def block(source, target):
        return np.full(((source + 2 * target) % 4, 5), 10 * source + target, "f4")

    blocks = [block(comm.rank, peer) for peer in range(3)]
    for counts in [9, 9, 9], [0, 0], [-1, 1, 1], [0.5, 0, 0]:
        with pytest.raises(InvalidArgumentError):
            comm.alltoall_counted(np.concatenate(blocks), counts)
    output, counts = comm.alltoall_counted(np.asfortranarray(np.concatenate(blocks)), np.array([*map(len, blocks)]))
    wanted = [block(peer, comm.rank) for peer in range(3)]
    assert counts == [*map(len, wanted)] and output.dtype == "f4" and np.array_equal(output, np.concatenate(wanted))


@group_of(3)
def test_the_tensors_of_a_list_may_lie_anywhere(rank):
    for count in 2, 30_000:
        # One rank's tensors are out of order and have the input between them, and another's need a copy.
        memory = torch.zeros(4, count, 2 if rank == 2 else 1)[:, :, 0]
        own, parts = memory[1], [memory[at] for at in ([3, 0, 2] if rank else [0, 2, 3])]
        dist.all_gather(parts, own.fill_(rank + 1))
        assert [part.unique().tolist() for part in (*parts, own)] == [[1], [2], [3], [rank + 1]]
        dist.reduce_scatter(own, parts)
        assert own.unique().tolist() == [3 * (rank + 1)]
        dist.gather(own, parts if rank == 1 else None, 1)
        dist.scatter(own, parts[::-1] if rank == 1 else None, 1)
        assert own.unique().tolist() == [3 * (3 - rank)]
        outputs = [torch.zeros(count) for _ in parts]
        dist.all_to_all(outputs, [part.fill_(10 * rank + peer) for peer, part in enumerate(parts)])
        assert [output.unique().tolist() for output in outputs] == [[10 * peer + rank] for peer in range(3)]
