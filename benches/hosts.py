#!/usr/bin/env python3
"""Runs a command as the ranks of a job on test hosts, whose links have a limited rate.

    benches/hosts.py --hosts 0,0,1,1 --mbit 1000 -- tutti bench allreduce -b 16M -e 16M

The hosts are network namespaces on this machine, and no traffic leaves them. It needs root and iproute2.
Each rank gets the variables of Tutti and of torch.distributed.
"""

import argparse
import os
import secrets
import subprocess
import sys
import time

PREFIX = f"tutti-bench-{os.getpid()}"
SWITCH = f"{PREFIX}-switch"


def inside(namespace: str, program: str, words: str) -> None:
    subprocess.run([program, "-n", namespace, *words.split()], check=True)


def address(host: int, rail: int) -> str:
    return f"10.99.{rail}.{host + 1}"


def connect(host: int, rails: int, mbit: int) -> None:
    """Gives a host a link to each rail's bridge. A token bucket limits what it sends."""
    namespace = f"{PREFIX}-{host}"
    inside(namespace, "ip", "link set lo up")
    for rail in range(rails):
        port = f"port{host}-{rail}"
        inside(SWITCH, "ip", f"link add {port} mtu 9000 type veth peer name eth{rail} mtu 9000 netns {namespace}")
        inside(SWITCH, "ip", f"link set {port} up master bridge{rail}")
        inside(namespace, "ip", f"address add {address(host, rail)}/24 dev eth{rail}")
        inside(namespace, "ip", f"link set eth{rail} up")
        # A smaller bucket loses traffic to late timers, and a larger one lets a call outrun the link.
        inside(namespace, "tc", f"qdisc add dev eth{rail} root tbf rate {mbit}mbit burst 512kb latency 50ms")


def run(hosts: list[int], rails: int, command: list[str]) -> int:
    """Runs the ranks until all have ended or one has failed, and returns the job's exit status."""
    first = address(hosts[0], 0)
    shared = os.environ | {
        "TUTTI_WORLD_SIZE": str(len(hosts)),
        "TUTTI_RENDEZVOUS": f"{first}:29400",
        "TUTTI_SECRET": secrets.token_hex(),
        "TUTTI_INTERFACES": ",".join(f"eth{rail}" for rail in range(rails)),
        "WORLD_SIZE": str(len(hosts)),
        "MASTER_ADDR": first,
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    ranks = []
    try:
        for rank, host in enumerate(hosts):
            own = {"TUTTI_RANK": str(rank), "RANK": str(rank), "TUTTI_HOST_ID": f"host{host}"}
            ranks.append(subprocess.Popen(["ip", "netns", "exec", f"{PREFIX}-{host}", *command], env=shared | own))
        while None in (codes := [process.poll() for process in ranks]) and not any(codes):
            time.sleep(0.1)
        return int(any(codes))
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def placement(text: str) -> list[int]:
    hosts = [int(word) for word in text.split(",")]
    if not all(0 <= host < 250 for host in hosts):
        raise argparse.ArgumentTypeError("a host's number must be from 0 to 249")
    return hosts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=placement, default=[0, 1], help="each rank's host; the default is 0,1")
    parser.add_argument("--rails", type=int, default=1, help="the links of each host")
    parser.add_argument("--mbit", type=int, default=1000, help="the rate of each link, in Mbit/s")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("making network namespaces needs root")

    made = []
    try:
        for namespace in [SWITCH, *(f"{PREFIX}-{host}" for host in set(arguments.hosts))]:
            subprocess.run(["ip", "netns", "add", namespace], check=True)
            made.append(namespace)
        for rail in range(arguments.rails):
            inside(SWITCH, "ip", f"link add bridge{rail} mtu 9000 up type bridge")
        for host in set(arguments.hosts):
            connect(host, arguments.rails, arguments.mbit)
        return run(arguments.hosts, arguments.rails, arguments.command)
    finally:
        for namespace in made:
            subprocess.run(["ip", "netns", "delete", namespace], check=False)


if __name__ == "__main__":
    sys.exit(main())
