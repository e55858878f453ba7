"""Timeouts, lost ranks, abort and shrink, through PyTorch."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_jobs import data, everyone, group_of, same
from tutti_ccl import AbortedError, MismatchError, PeerLostError, TimedOutError

SHORT = timedelta(seconds=0.3)


@pytest.mark.parametrize("other", [torch.zeros(7), torch.zeros(6, dtype=torch.int32)])
@group_of(2)
def test_ranks_that_disagree_get_an_error(rank, other):
    with pytest.raises(MismatchError, match="allreduce"):
        dist.all_reduce(other if rank else torch.zeros(6))


@pytest.mark.parametrize("given_to", ["new_group", "set_timeout", "the call"])
@group_of(2)
def test_a_timeout_names_the_late_rank(rank, place, given_to):
    group = dist.new_group(timeout=SHORT if given_to == "new_group" else None)
    options = dist.AllreduceOptions()
    if given_to == "set_timeout":
        group.set_timeout(SHORT)
    elif given_to == "the call":
        options.timeout = SHORT
    if rank == 0:
        with pytest.raises(TimedOutError, match="300ms.*rank 1") as caught:
            group.allreduce([data(0)], options).wait()
        assert caught.value.rank == 1
    place.meet("timed out")


@group_of(2)
def test_work_goes_on_after_a_wait_that_timed_out(rank, place):
    if rank:
        place.hear("gave up")
    work = dist.all_reduce(x := data(rank), async_op=True)
    if rank == 0:
        with pytest.raises(TimedOutError):
            work.wait(timedelta(milliseconds=10))
        assert not work.is_completed()
        place.tell("gave up")
    work.wait()
    same(x, sum(everyone()))


@group_of(2)
def test_abort_ends_a_blocked_call_here_and_fails_the_peer(rank, place):
    if rank == 0:
        future = dist.irecv(torch.zeros(1), 1).get_future()
        threading.Timer(0.2, dist.group.WORLD.abort).start()
        with pytest.raises(AbortedError):
            dist.barrier()
        with pytest.raises(RuntimeError, match="rank 0 aborted"):
            future.wait()
    place.meet("aborted")
    if rank == 1:
        with pytest.raises(PeerLostError, match="rank 0"):
            dist.recv(torch.zeros(1), 0)
    dist.distributed_c10d._abort_process_group()


@pytest.mark.parametrize("call", ["blocking", "asynchronous", "wait", "receive", "monitored_barrier"])
@group_of(2)
def test_a_longer_timeout_of_its_own_counts(rank, call):
    group, options, long = dist.group.WORLD, dist.AllreduceOptions(), timedelta(seconds=100)
    dist.barrier()
    group.set_timeout(SHORT)
    options.timeout, options.asyncOp = long, call == "asynchronous"
    time.sleep(rank)
    if call == "monitored_barrier":
        dist.monitored_barrier(timeout=long)
    elif call == "receive":
        (dist.isend(data(1), 0) if rank else dist.irecv(data(0), 1)).wait(long)
    else:
        work = (
            dist.all_reduce(x := data(rank), async_op=True)
            if call == "wait"
            else group.allreduce([x := data(rank)], options)
        )
        time.sleep(1 - rank if call == "asynchronous" else 0)
        assert work is None or work.wait(long if call == "wait" else timedelta(0))
        same(x, sum(everyone()))


@group_of(2)
def test_the_clock_of_a_receive_runs_only_in_a_wait(rank, place):
    dist.barrier()
    dist.group.WORLD.set_timeout(SHORT)
    early, never = dist.irecv(x := torch.zeros(6), 1 - rank), dist.irecv(torch.zeros(1), 1 - rank, tag=1)
    future = early.get_future()
    for _ in range(10):
        time.sleep(0.1)
        assert not never.is_completed()
    dist.send(data(rank), 1 - rank)
    future.wait()
    same(x, data(1 - rank))
    if rank == 0:
        with pytest.raises(TimedOutError, match="300ms.*rank 1"):
            never.wait()
    place.meet("timed out")


@group_of(2)
def test_a_future_is_done_after_a_wait(rank):
    for is_asked_first in [False, True] * 50:
        work = dist.all_reduce(data(rank), async_op=True)
        future = work.get_future() if is_asked_first else None
        work.wait()
        assert (future or work.get_future()).done()


@pytest.mark.parametrize("victim", [0, 2])
@group_of(3)
def test_training_names_a_dead_rank_and_goes_on_without_it(rank, place, victim):
    layer = torch.nn.Linear(6, 1, bias=False)
    model = DistributedDataParallel(layer)
    loss = model(data(rank)).sum()
    place.meet("ready")
    if rank == victim:
        place.die()
    with pytest.raises(RuntimeError, match=f"rank {victim}"):
        loss.backward()
    del model, loss

    dist.shrink_group([victim], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
    survivors = [it for it in range(3) if it != victim]
    assert (dist.get_world_size(), dist.group.WORLD.rank()) == (2, survivors.index(rank))
    model = DistributedDataParallel(layer := torch.nn.Linear(6, 1, bias=False))
    model(data(rank)).sum().backward()
    same(layer.weight.grad[0], sum(map(data, survivors)) / 2)


@group_of(3)
def test_monitored_barrier_names_the_absent(rank, place):
    dist.monitored_barrier()
    if rank == 0:
        place.hear("waiting")
        with pytest.raises(TimedOutError, match="Rank 2 failed to pass") as caught:
            dist.monitored_barrier(timeout=timedelta(seconds=2))
        assert caught.value.rank == 2
    elif rank == 1:
        place.tell("waiting")
        with pytest.raises(PeerLostError, match="Rank 1 successfully reached"):
            dist.monitored_barrier()
    place.meet("reported")
