"""Closing, exiting, and the messages of ranks that outlive another."""

import os
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import tutti_ccl
from jobs import BIN, fork, ranks, run
from torch_jobs import data, group_of, same, start
from tutti_ccl import PeerLostError, UsageError

LONG = 1 << 20


@ranks(2)
def test_closing_cancels_an_open_receive_and_frees_its_array(comm, place):
    if comm.rank == 0:
        request = comm.start.receive(room := bytearray(4))
        comm.close()
        with pytest.raises(UsageError, match="closed"):
            request.wait()
        room.clear()
    place.meet("closed")
    assert comm.rank == 0 or comm.error() is None


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("way", ["close", "drop", "end"])
def test_work_that_was_started_reaches_a_late_peer(way, hosts):
    def body(place):
        comm = tutti_ccl.Communicator.from_env()
        x, y = np.full(LONG, 1.0 + comm.rank), np.full(LONG, 7.0 * (comm.rank == 0))
        if comm.rank == 0:
            comm.start.receive(np.zeros(1), 1, tag=9)
            comm.start.allreduce(x, x)
            comm.start.send(y, 1)
            for tag in range(1, 50):
                comm.send(np.full(3, tag), 1, tag)
            place.tell("leaving")
            return comm.close() if way == "close" else None if way == "drop" else globals().update(kept=comm)
        place.hear("leaving")
        time.sleep(0.7)
        comm.allreduce(x, x)
        comm.receive(y, 0, 0)
        assert (x == 3).all() and (y == 7).all()
        for tag in range(1, 50):
            comm.receive(small := np.zeros(3, int), 0, tag)
            assert small.tolist() == [tag] * 3
        with pytest.raises(PeerLostError, match="rank 0 has left"):
            comm.barrier()

    fork(2, body, hosts)


@pytest.mark.parametrize("hosts", [1, 2])
def test_ranks_whose_sends_nobody_receives_do_not_wait_for_each_other(hosts):
    def body(place):
        comm = tutti_ccl.Communicator.from_env(timeout=1000)
        request = comm.start.send(np.zeros(LONG), 1 - comm.rank)
        comm.close()
        with pytest.raises(PeerLostError, match=f"rank {1 - place.rank}"):
            request.wait()

    fork(2, body, hosts)


@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize("end", ["is killed", "returns"])
def test_a_message_between_two_ranks_outlives_a_third(end, hosts):
    def body(place):
        start(place)
        listening = dist.irecv(torch.zeros(1), 2) if place.rank < 2 else None
        dist.barrier()
        place.meet("ready")
        if place.rank == 2:
            return place.die() if end == "is killed" else None
        with pytest.raises(PeerLostError, match="rank 2"):
            listening.wait()
        for count in 1, LONG:
            time.sleep(0.6 * place.rank)
            dist.send(data(1, count), 0) if place.rank else dist.recv(x := torch.zeros(count), 1)
            assert place.rank or torch.equal(x, data(1, count))

    fork(3, body, hosts)


@group_of(2)
def test_destroying_a_group_ends_a_listener_and_delivers_the_rest(rank):
    errors = []

    def listen():
        with pytest.raises(RuntimeError) as caught:
            listening.wait()
        errors.append(caught.value)

    listening = dist.irecv(torch.zeros(1), 1 - rank)
    (listener := threading.Thread(target=listen)).start()
    time.sleep(0.5 * rank)
    dist.all_reduce((x := data(rank, LONG))[::2], async_op=True)
    dist.destroy_process_group()
    listener.join()
    same(x[::2], (data(0, LONG) + data(1, LONG))[::2])
    assert len(errors) == 1


def job(tmp_path, program, **options):
    (script := tmp_path / "program.py").write_text(program)
    return run(BIN / "tutti", "run", "-n", 2, "--keep-going", sys.executable, script, **options)


def test_exit_hooks_can_make_calls_and_leave_work_behind(tmp_path):
    program = """
import atexit, time

def last():
    x = np.ones(1 << 20)
    if comm.rank == 0:
        return comm.start.allreduce(x, x)
    time.sleep(0.7)
    comm.allreduce(x, x)
    print("the sum is", x.sum())

atexit.register(last)
import numpy as np, tutti_ccl
comm = tutti_ccl.Communicator.from_env()
"""
    assert f"the sum is {2 << 20}" in job(tmp_path, program)


@pytest.mark.parametrize("end", ["1 / 0", "sys.exit(3)", "with comm: 1 / 0", "del comm; sys.exit(3)"])
def test_a_rank_that_fails_does_not_wait_for_its_work(tmp_path, end):
    program = f"""
import sys, numpy as np, tutti_ccl
comm = tutti_ccl.Communicator.from_env(timeout=1000)
if comm.rank == 0:
    comm.start.send(np.ones(1 << 20), 1)
    {end}
try:
    comm.barrier()
except tutti_ccl.PeerLostError as error:
    print("lost rank", error.rank)
"""
    assert "lost rank 0" in job(tmp_path, program, check=False)


def test_threads_that_are_inside_pytorch_do_not_disturb_the_exit(tmp_path):
    program = f"""
import atexit, os, threading, torch, torch.distributed as dist
rank = int(os.environ["TUTTI_RANK"])
atexit.register(lambda: (dist.barrier(), print("the hook has run", flush=True)))
dist.init_process_group("tutti", "file://{tmp_path}/store", rank=rank, world_size=2)
threading.Thread(target=lambda: dist.irecv(torch.zeros(1), 1 - rank).get_future().wait(), daemon=True).start()
threading.Thread(target=dist.recv, args=[torch.zeros(1), 1 - rank], daemon=True).start()
dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda _: None)
"""
    assert job(tmp_path, program).count("the hook has run") == 2


def test_a_forked_child_has_library_arrays_of_its_own():
    def body(place):
        x = tutti_ccl.zeros(5000)
        x[:] = 1
        if not (child := os.fork()):
            x[::2] += 1
            os._exit(0 if x.sum() == 7500 else 1)
        assert os.waitpid(child, 0)[1] == 0 and (x == 1).all()

    fork(1, body)


@group_of(2)
def test_a_destroy_under_a_caught_exception_still_delivers(rank, place):
    total = torch.ones(1 << 20)
    if rank == 0:
        try:
            work = dist.all_reduce(total, async_op=True)
            raise StopIteration
        except StopIteration:
            dist.destroy_process_group()
        place.tell("destroyed")
        work.wait()
    else:
        place.hear("destroyed")
        dist.all_reduce(total)
    assert (total == 2).all()
