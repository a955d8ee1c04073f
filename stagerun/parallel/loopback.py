"""Keeps a job whose ranks are all on one machine off the network."""

import os
import socket

from torch.distributed import TCPStore

ADDRESS = "127.0.0.1"
NAMES = ("localhost", ADDRESS, "::1")


def confine_collectives() -> None:
    """gloo and NCCL would listen on the machine's own address. An interface that the user names stays."""
    interface = next((name for _, name in socket.if_nameindex() if name == "lo0"), "lo")
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = os.environ.get(variable) or interface


def serve_store(port: int = 0) -> TCPStore:
    """torch's stores listen on all interfaces, whatever host they are given, unless they get a socket.

    For as long as this one lives, a store that torch opens on its port in this process uses its server.
    """
    listener = socket.create_server((ADDRESS, port), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return TCPStore(ADDRESS, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
