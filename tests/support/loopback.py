"""The network namespace that `make` starts real engines and harnesses in."""

import fcntl
import socket
import struct

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def other_interfaces():
    return [name for _, name in socket.if_nameindex() if name != "lo"]


def bring_up_loopback():
    """It is down in a new namespace."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
