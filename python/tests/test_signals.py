"""Signal handlers run between calls, and the group lives on."""

import ctypes
import faulthandler
import functools
import os
import signal
import socket
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import tutti_ccl
from jobs import fork, ranks
from torch_jobs import group_of, same
from tutti_ccl import AbortedError, PeerLostError


def signal_during_next_call(place, number, times=1):
    """On rank 0 the signals come while it waits for rank 1, which is held until they have."""

    def send():
        for _ in range(times):
            time.sleep(0.4)
            os.kill(os.getpid(), number)
        time.sleep(0.3)
        place.tell("signalled")

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=send).start() if place.rank == 0 else place.hear("signalled")


NUMPY_CALLS = {
    "allreduce": lambda comm: comm.allreduce(1),
    "receive": lambda comm: comm.send(b"a", 0) if comm.rank else comm.receive(bytearray(1)),
    "split": lambda comm: comm.split(0),
    "pickled broadcast": lambda comm: comm.pickled.broadcast("text", 1),
    "pickled alltoall": lambda comm: comm.pickled.alltoall([1, "two"]),
    "pickled receive": lambda comm: comm.pickled.send([1], 0) if comm.rank else comm.pickled.receive(),
}


@pytest.mark.parametrize("call", NUMPY_CALLS)
@ranks(2)
def test_one_ctrl_c_takes_effect_after_the_call(comm, place, call):
    with pytest.raises(KeyboardInterrupt):
        signal_during_next_call(place, signal.SIGINT)
        NUMPY_CALLS[call](comm)
        time.sleep(60) if comm.rank == 0 else signal.raise_signal(signal.SIGINT)
    assert comm.pickled.allgather(comm.rank) == [0, 1]


@pytest.mark.parametrize("call", ["allreduce", "receive", "split"])
@ranks(2)
def test_a_second_ctrl_c_ends_a_call_that_hangs(comm, place, call):
    signal_during_next_call(place, signal.SIGINT, times=2)
    if comm.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            NUMPY_CALLS[call](comm)
        assert isinstance(comm.error(), AbortedError)
    else:
        with pytest.raises(PeerLostError, match="rank 0"):
            comm.receive(bytearray(1), 0)


@ranks(2)
def test_an_event_loop_hears_of_ctrl_c_once(comm, place):
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno())
    signal_during_next_call(place, signal.SIGINT)
    signal.signal(signal.SIGINT, lambda *_: None)
    comm.barrier()
    assert comm.rank or reader.recv(9) == bytes([signal.SIGINT])


@ranks(2)
def test_ctrl_c_leaves_a_request_running(comm, place):
    signal_during_next_call(place, signal.SIGINT)
    request = comm.start.allreduce(x := np.ones(1), x)
    if comm.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            request.wait()
    request.wait()
    assert x == 2


def test_ctrl_c_ends_a_start_up():
    def body(place):
        with pytest.raises(KeyboardInterrupt):
            signal_during_next_call(place, signal.SIGINT)
            tutti_ccl.Communicator.from_env(world_size=2)

    fork(1, body)


TORCH_CALLS = {
    "plain": (lambda: torch.ones(4, 6), dist.all_reduce),
    "strided": (lambda: torch.ones(6, 4).T, dist.all_reduce),
    "waited for": (lambda: torch.ones(6, 4).T, lambda x: dist.all_reduce(x, async_op=True).wait()),
    "sparse": (lambda: torch.ones(4, 6).to_sparse(), dist.all_reduce),
    "monitored": (lambda: torch.full([4, 6], 2.0), lambda _: dist.monitored_barrier()),
}


@pytest.mark.parametrize("kind", TORCH_CALLS)
@group_of(2)
def test_a_handler_sees_the_whole_result_and_can_make_calls(rank, place, kind):
    make, call = TORCH_CALLS[kind]
    x, saved = make(), []

    def save(*_):
        saved.append(x.to_dense().clone())
        dist.barrier()

    signal.signal(signal.SIGUSR1, save)
    signal_during_next_call(place, signal.SIGUSR1)
    call(x)
    if rank == 1:
        save()
    same(saved, [torch.full([4, 6], 2.0)])


@group_of(2)
def test_a_second_ctrl_c_ends_a_collective(rank, place):
    signal_during_next_call(place, signal.SIGINT, times=2)
    if rank == 0:
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1), async_op=True).wait()


@group_of(2)
def test_ctrl_c_in_new_group_takes_effect_once_all_have_met(rank, place):
    with pytest.raises(KeyboardInterrupt):
        signal_during_next_call(place, signal.SIGINT)
        dist.new_group()
        time.sleep(60) if rank == 0 else signal.raise_signal(signal.SIGINT)
    dist.all_reduce(total := torch.ones(1))
    assert total == 2


@group_of(2)
def test_an_exception_while_a_future_is_made_leaves_the_work_usable(rank):
    work = dist.all_reduce(total := torch.ones(1), async_op=True)
    with mock.patch("threading.Thread.start", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        work.get_future()
    work.wait()
    assert total == 2 and work.get_future().done()


def model_of_many_buckets():
    layers = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(8)])
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
    # The first steps have one bucket.
    for _ in range(2):
        model(torch.ones(1, 512)).sum().backward()
    model.zero_grad()
    return model


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
@group_of(2)
def test_a_handler_runs_after_all_buckets_of_a_backward_pass(rank, number):
    model, saved = model_of_many_buckets(), []

    def save(*_):
        saved.append([weight.grad is not None and weight.grad.clone() for weight in model.parameters()])
        dist.barrier()

    signal.signal(number, save)
    loss = model(torch.full([1, 512], float(rank))).sum()
    # A hook in native code, which sends the signal and cannot run its handler.
    send = functools.partial(
        ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.py_object)(("raise", ctypes.CDLL(None))), number
    )
    if rank == 0:
        model.module[6].weight.register_hook(send)
    loss.backward()
    if rank == 1:
        save()
    same(saved, [[weight.grad for weight in model.parameters()]])
    assert signal.getsignal(number) is save


@group_of(2)
def test_one_ctrl_c_while_a_backward_pass_waits_leaves_all_gradients_reduced(rank, place):
    model = model_of_many_buckets()
    batch = torch.full([1, 512], float(rank))
    model(batch).sum().backward()
    right = [weight.grad.clone() for weight in model.parameters()]
    model.zero_grad()
    loss = model(batch).sum()
    with pytest.raises(KeyboardInterrupt):
        signal_during_next_call(place, signal.SIGINT)
        loss.backward()
        time.sleep(60) if rank == 0 else signal.raise_signal(signal.SIGINT)
    same([weight.grad for weight in model.parameters()], right)


@group_of(1)
def test_a_handler_runs_in_the_programs_own_hook(rank):
    events, x = [], torch.ones(1, requires_grad=True)

    def hook(_):
        signal.raise_signal(signal.SIGUSR1)
        events.append("hook")

    signal.signal(signal.SIGUSR1, lambda *_: events.append("handler"))
    x.register_hook(hook)
    x.sum().backward()
    assert events == ["handler", "hook"]


@pytest.mark.parametrize("with_faulthandler", [False, True])
@group_of(2)
def test_a_second_ctrl_c_ends_a_backward_pass(rank, place, with_faulthandler):
    model = model_of_many_buckets()
    loss = model(torch.ones(1, 512)).sum()
    signal_during_next_call(place, signal.SIGINT, times=2)
    if rank == 0:
        if with_faulthandler:
            faulthandler.register(signal.SIGINT, os.open(os.devnull, os.O_WRONLY), chain=True)
        with pytest.raises(KeyboardInterrupt):
            loss.backward()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        place.tell("ended")
    else:
        place.hear("ended")
