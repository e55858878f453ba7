"""Other people's frameworks give the same results on Tutti as on Gloo. `.ci/frameworks` runs this."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BASE = {"TUTTI_INTERFACES": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
AS_GLOO = {"TUTTI_AS_GLOO": "1", "TUTTI_LOG": "info"}
SIGN_OF_TUTTI = "tutti info:"


def run(*command, folder, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        env=os.environ | BASE | variables,
        cwd=folder,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=900,
        check=False,
    )
    return done.returncode, done.stdout


def results(*command, folder, **variables):
    """What a program prints after `result:`, on Gloo and then on Tutti."""
    found = []
    for backend in {}, AS_GLOO:
        code, output = run(*command, folder=folder, **variables, **backend)
        assert code == 0 and (SIGN_OF_TUTTI in output) == bool(backend), output
        found.append(json.loads(re.search(r"result: (.*)", output)[1]))
    return found


TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2


@pytest.mark.parametrize("framework", ["lightning", "zero1", "zero2", "zero3"])
def test_training_gives_the_same_weights(framework, tmp_path):
    gloo, tutti = results(*TORCHRUN, HERE / "train.py", framework, folder=tmp_path, DS_ACCELERATOR="cpu")
    assert tutti == gloo and any(gloo)


@pytest.mark.parametrize("hosts", [1, 2])
def test_vllm_gives_the_same_tokens(hosts, tmp_path):
    gloo, tutti = results(HERE / "serve.py", os.environ["TEST_MODEL"], hosts, folder=tmp_path)
    print(f"tokens a second on {hosts} hosts: Gloo {gloo['rate']:.1f}, Tutti {tutti['rate']:.1f}")
    assert tutti["tokens"] == gloo["tokens"] and tutti["hosts"] == hosts


def test_torchft_passes_the_tests_of_process_groups_that_gloo_passes(tmp_path):
    def passed(*options, **variables):
        command = "-m", "pytest", "-rp", *options, "--pyargs", "torchft.process_group_test"
        return set(re.findall(r"^PASSED \S*?(::\S+)", run(*command, folder=tmp_path, **variables)[1], re.MULTILINE))

    # The tests are numbered in the order of a set.
    gloo = passed(PYTHONHASHSEED="0")
    in_its_place = passed(PYTHONHASHSEED="0", TUTTI_AS_GLOO="1")
    own_class = passed("-p", "torchft_plugin", PYTHONHASHSEED="0", PYTHONPATH=str(HERE))
    print(f"Gloo passes {len(gloo)}, Tutti in its place {len(in_its_place)}, ProcessGroupTutti {len(own_class)}")
    assert len(gloo) > 20 and (gloo - in_its_place, gloo - own_class) == (set(), set())


@pytest.mark.parametrize("group", ["tutti", "gloo"])
def test_torchft_replicas_agree_after_a_kill_a_stop_and_a_rejoin(group, tmp_path):
    from torchft._torchft import LighthouseServer

    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=2, join_timeout_ms=1000, heartbeat_timeout_ms=2000)
    environment = os.environ | BASE | {"TUTTI_AS_GLOO": str(group == "gloo")}
    logs = [tmp_path / f"weights{replica}" for replica in range(3)]

    def start(replica):
        command = [sys.executable, HERE / "replica.py", group, lighthouse.address(), logs[replica]]
        return subprocess.Popen(command, env=environment)

    def weights(replica):
        """By step."""
        lines = logs[replica].read_text().split("\n")[:-1] if logs[replica].exists() else []
        return {int(step): digest for step, digest in map(str.split, lines)}

    def await_steps(*replicas):
        """Until these have all made ten more steps, and the same."""
        goal = max(max(weights(replica), default=0) for replica in range(3)) + 10
        deadline = time.monotonic() + 120
        while not any(step >= goal for step in set.intersection(*(set(weights(it)) for it in replicas))):
            assert time.monotonic() < deadline, f"replicas {replicas} do not reach step {goal}"
            time.sleep(0.1)

    replicas = [start(replica) for replica in range(3)]
    try:
        await_steps(0, 1, 2)
        replicas[2].kill()
        replicas[2].wait()
        await_steps(0, 1)
        replicas[2] = start(2)
        await_steps(0, 1, 2)
        replicas[0].send_signal(signal.SIGSTOP)
        await_steps(1, 2)
        replicas[0].send_signal(signal.SIGCONT)
        await_steps(0, 1, 2)
    finally:
        for replica in replicas:
            replica.kill()
            replica.wait()
        lighthouse.shutdown()
    logged = [weights(replica) for replica in range(3)]
    assert all(len({it[step] for it in logged if step in it}) == 1 for step in logged[1])
    assert len(set(logged[1].values())) == len(logged[1])
