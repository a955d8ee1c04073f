"""The network interface for gloo, which a job of several nodes uses even beside NCCL.

gloo ignores NCCL_SOCKET_IFNAME, and listens on the address of the host's own name. Debian and Ubuntu make
that 127.0.1.1, where no other node can reach it.
"""

import contextlib
import ipaddress
import socket
from collections.abc import Mapping, Sequence

import psutil

from stagerun.common.environment import LAST_HOST


def gloo_interface(environment: Mapping[str, str], rendezvous_host: str) -> str | None:
    """None where gloo's own choice will do, or the user has made one."""
    if environment.get("GLOO_SOCKET_IFNAME") or rendezvous_host == "localhost":
        return None
    interfaces = _interfaces()
    for_nccl = _matching(environment.get("NCCL_SOCKET_IFNAME", ""), list(interfaces))
    if not for_nccl and _source_address(socket.gethostname()):
        return None
    # The first node is the rendezvous host itself, so it needs another node to find a route to.
    for host in filter(None, (rendezvous_host, environment.get(LAST_HOST))):
        source = _source_address(host)
        for name in for_nccl or interfaces:
            if source in interfaces[name]:
                return name
    # Any guess is better than the loopback.
    guesses = for_nccl or [name for name in interfaces if not name.startswith(("docker", "virbr", "br-"))]
    return guesses[0] if guesses else None


def _interfaces() -> dict[str, list[str]]:
    """The interfaces that are up, each with those of its addresses that another host could use."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found: dict[str, list[str]] = {}
    for name, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            if name in up and each.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(each.address)
                if not (address.is_loopback or (address.version == 6 and address.is_link_local)):
                    found.setdefault(name, []).append(each.address)
    return found


def _matching(setting: str, names: Sequence[str]) -> list[str]:
    """NCCL takes a list of prefixes. A leading ^ excludes them, and a leading = makes them whole names."""
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    exact = setting.startswith("=")
    words = [word.partition(":")[0] for word in setting.removeprefix("=").split(",") if word]
    named = [it for word in words for it in names if (it == word if exact else it.startswith(word))]
    if excludes:
        return [name for name in names if name not in named]
    return named


def _source_address(host: str) -> str | None:
    """This node's address on its route to `host`. None if there is no route, or it is the loopback."""
    try:
        targets = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    # gloo too takes the first address that works.
    for family, kind, _, _, target in targets:
        # Connecting a UDP socket picks the route, and sends nothing.
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            source = probe.getsockname()[0]
            return None if ipaddress.ip_address(source).is_loopback else source
    return None
