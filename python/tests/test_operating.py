"""A job says which rank is slow or stuck, and where."""

import ctypes
import json
import os
import pickle
import re
import signal
import socket
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import tutti_ccl
import tutti_ccl.torch
from jobs import BIN, fork, ranks, run
from torch._C import _distributed_c10d as c10d
from torch_jobs import data, group_of

SECRET_VALUE = "a value that must not be shown"


def stuck_in_python(place, hidden=SECRET_VALUE):
    place.hear("gave up")


def stuck_with_the_gil(place, hidden=SECRET_VALUE):
    # The calls of a PyDLL keep the GIL. This one returns when the other rank opens the pipe.
    ctypes.PyDLL(None).open(bytes(place.folder / "pipe"), os.O_RDONLY)


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("stuck", [stuck_in_python, stuck_with_the_gil])
def test_a_timeout_shows_where_the_late_rank_is(stuck, hosts):
    def body(place):
        log = place.folder / f"log{place.rank}"
        os.dup2(os.open(log, os.O_CREAT | os.O_WRONLY), 2)
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        if place.rank == 0:
            os.mkfifo(place.folder / "pipe")
        with tutti_ccl.Communicator.from_env() as comm:
            pids = comm.allgather(os.getpid())
        with tutti_ccl.Communicator.from_env(timeout=6) as comm:
            comm.set_name("solvers")
            if place.rank == 1:
                return stuck(place)
            with pytest.raises(tutti_ccl.TimedOutError) as caught:
                comm.barrier()
            text = str(caught.value)
            assert f'in the group "solvers"\nrank 1 is process {pids[1]} on host {socket.gethostname()}' in text
            assert re.search(rf'File "{__file__}", line \d+ in {stuck.__name__}\n', text), text
            while stuck.__name__ not in (saved := (place.folder / "log1").read_text()):
                time.sleep(0.01)
            assert SECRET_VALUE not in text + saved
            assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
            place.tell("gave up")
            if stuck is stuck_with_the_gil:
                os.open(place.folder / "pipe", os.O_WRONLY)

    fork(2, body, hosts)


def test_a_long_wait_gets_one_warning_and_status_has_the_stacks():
    def body(place):
        log = place.folder / "log"
        os.dup2(os.open(log, os.O_CREAT | os.O_WRONLY | os.O_APPEND), 2)
        with tutti_ccl.Communicator.from_env(stall_warning=3) as comm:
            if place.rank == 2:
                threading.Thread(target=stuck_in_python, args=[place]).start()
                while "has waited 6s" not in log.read_text():
                    time.sleep(0.01)
                assert re.findall(r"rank (\d) has waited 3s", log.read_text()) == ["0"]
                status = json.loads(run(BIN / "tutti", "status", os.getpid(), "--stacks", "--json"))
                stacks = [it["text"] for it in status["jobs"][0]["stacks"]]
                assert stacks[0] == stacks[1] and "in barrier" in stacks[0]
                assert "stuck_in_python" in stacks[2].partition("another thread")[2]
                place.tell("gave up")
            comm.barrier()

    fork(3, body, hosts=2)


@ranks(2)
def test_stacks_can_be_taken_while_threads_run(comm, place):
    def churn(depth):
        return churn(depth - 1) if depth else place.knows("done")

    def work():
        while not churn(80):
            pass

    threads = [threading.Thread(target=work) for _ in range(4 * comm.rank)]
    for thread in threads:
        thread.start()
    if comm.rank == 0:
        try:
            assert any("in churn" in run(BIN / "tutti", "status", os.getpid(), "--stacks") for _ in range(5))
        finally:
            place.tell("done")
    for thread in threads:
        thread.join()
    assert comm.allreduce(1) == 2


TRAINING = """
import datetime, sys, time, torch, torch.distributed as dist

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        time.sleep(600 * (index == 4 and rank == 1))
        return torch.ones(3)

dist.init_process_group("tutti", timeout=datetime.timedelta(seconds=8))
rank = dist.get_rank()
for batch in torch.utils.data.DataLoader(Data(), num_workers=int(sys.argv[1])):
    dist.all_reduce(batch)
"""


@pytest.mark.parametrize(("workers", "line"), [(0, "line 9 in __getitem__"), (1, "line 14 in <module>")])
def test_under_torchrun_the_output_names_the_line_of_a_rank_that_hangs_in_its_data(workers, line, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    output = run(*launcher, "--nproc-per-node", 2, tmp_path / "train.py", workers, check=False)
    error = output.partition("Timed out waiting")[2]
    assert re.search(rf'"default_pg \(0\)"\n.*rank 1 is process \d+ on host {socket.gethostname()}', error), output
    assert f'train.py", {line}' in error, output


@group_of(4, hosts=2)
def test_a_jobs_groups_are_shown_together_and_its_straggler_is_found(rank, place):
    pairs = [dist.new_group(members, group_desc="pair") for members in ([0, 1], [2, 3])]
    time.sleep(2 * (rank == 3))
    dist.barrier(pairs[rank // 2])
    dist.barrier()
    if rank == 0:
        assert max(tutti_ccl.torch.stragglers(), key=lambda it: it.delayed_others_s).rank == 3
        status = json.loads(run(BIN / "tutti", "status", os.getpid(), "--json"))
        members = {it["name"]: [member["job_rank"] for member in it["ranks"]] for it in status["communicators"]}
        assert members == {"default_pg (0)": [0, 1, 2, 3], "pair (1)": [0, 1], "pair (2)": [2, 3]}
        assert len(status["jobs"]) == 1
        with pytest.raises(tutti_ccl.InvalidArgumentError, match="not in it"):
            tutti_ccl.torch.stragglers(pairs[1])
    place.meet("shown")


@group_of(2)
def test_the_profiler_shows_each_call_with_its_shapes(rank):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        dist.all_reduce(data(rank))
        time.sleep(0.1 * rank)
        dist.all_gather([data(0, 3), data(0, 3)], data(rank, 3), async_op=True).wait()
        dist.recv(data(0, 2), 0) if rank else dist.send(data(0, 2), 1)
        dist.barrier()
    events = [(it.name, it.input_shapes) for it in profile.events() if it.name.startswith("tutti:")]
    message = "tutti:recv" if rank else "tutti:send"
    assert events == [("tutti:all_reduce", [[6]]), ("tutti:all_gather", [[3]]), (message, [[2]]), ("tutti:barrier", [])]


@pytest.mark.skipif(not hasattr(c10d, "FlightRecorderHook"), reason="this PyTorch cannot record Python's backends")
@group_of(2)
def test_the_flight_recorder_tells_finished_calls_from_the_one_that_hangs(rank, place):
    def states():
        return [it["state"] for it in pickle.loads(c10d._dump_fr_trace(backend="tutti"))["entries"]]

    dist.all_reduce(data(rank))
    dist.all_reduce(data(rank, 1 << 16), async_op=True).wait()
    dist.recv(data(0), 0) if rank else dist.send(data(0), 1)
    if rank:
        place.hear("looked")
    work = dist.all_reduce(data(rank), async_op=True)
    if rank == 0:
        assert states() == ["completed"] * 3 + ["scheduled"]
        place.tell("looked")
    # Nobody waits for the work.
    assert work.get_future_result().wait() == 0
    while states() != ["completed"] * 4:
        time.sleep(0.01)


def test_a_group_is_made_from_a_store_alone():
    def body(place):
        store = dist.FileStore(str(place.folder / "store"))
        for bad, cause in ({"rank": 2}, "rank is 2"), ({"timeout": 5}, "timedelta"), ({"name": ""}, "name"):
            with pytest.raises(tutti_ccl.InvalidArgumentError, match=cause):
                tutti_ccl.torch.create_group(store, **{"rank": place.rank, "size": 2} | bad)
        group = tutti_ccl.torch.create_group(store, place.rank, 2, timedelta(minutes=1), "replicas")
        dist.all_reduce(total := torch.ones(2), group=group)
        group.allreduce([total]).wait()
        assert total.tolist() == [4, 4] and len(tutti_ccl.torch.stragglers(group)) == 2
        place.meet("summed")
        if place.rank:
            return group.abort()
        with pytest.raises(tutti_ccl.PeerLostError, match="rank 1 aborted.*Connection closed by peer"):
            group.barrier().wait()

    fork(2, body)
