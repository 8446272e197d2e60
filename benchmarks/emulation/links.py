"""Two network namespaces joined by a rate-limited link. Making them needs root, `ip` and `tc`."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

RATES = {"loopback": None, "5gbit": "5gbit", "2gbit": "2gbit", "500mbit": "500mbit"}


class End(NamedTuple):
    prefix: list[str]
    """What a command starts with to run at this end."""
    variables: dict[str, str]


@contextmanager
def link(name, congestion=None):
    """The two ends, as ranks 0 and 1. `congestion` replaces TCP's congestion control on a limited link."""
    port = str(20000 + os.getpid() % 10000)

    def end(rank, prefix, address, interface):
        variables = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": address, "MASTER_PORT": port}
        return End(prefix, {**variables, "GLOO_SOCKET_IFNAME": interface})

    if RATES[name] is None:
        yield [end(rank, [], "127.0.0.1", "lo") for rank in range(2)]
        return
    spaces = [f"torchtwin-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as stack:
        for space in spaces:
            _run(f"ip netns add {space}")
            stack.callback(_run, f"ip netns delete {space}")
        _run(f"ip link add wire netns {spaces[0]} type veth peer name wire netns {spaces[1]}")
        for rank, space in enumerate(spaces):
            _run(f"ip -n {space} address add 192.0.2.{rank + 1}/24 dev wire")
            _run(f"ip -n {space} link set wire up")
            _run(f"ip -n {space} link set lo up")
            if congestion:
                _run(f"ip -n {space} route replace 192.0.2.0/24 dev wire congctl {congestion}")
            _run(f"tc -n {space} qdisc add dev wire root tbf rate {RATES[name]} burst 256kb latency 100ms")
        yield [
            end(
                rank,
                [
                    "ip",
                    "netns",
                    "exec",
                    space,
                ],
                "192.0.2.1",
                "wire",
            )
            for rank, space in enumerate(spaces)
        ]


def _run(command):
    subprocess.run(command.split(), check=True)
