"""Choosing the network interface that reaches the other hosts."""

import contextlib
import os
import socket
import struct
import sys

_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


def interface_to_first_host() -> str | None:
    """Return the interface that gloo should use, in a job on several Linux hosts.

    Left alone gloo goes by this host's name, which often resolves to an address of its own only.
    """
    is_alone = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    if is_alone or "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux":
        return None
    import fcntl

    with contextlib.suppress(OSError, KeyError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        # This finds the route, and sends nothing.
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))
                if answer[20:24] == own and own[0] != 127:
                    return name
    return None
