"""Confines each Python process with this directory on its path to loopback, and records what NVFlare's sites send.

NVFlare connects a UDP socket to a private address to learn its own, and uses 127.0.0.1 if that fails. It also binds
to all interfaces to find a free port.
"""

import os
import socket
import sys
from pathlib import Path

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
_connect, _bind, _send = socket.socket.connect, socket.socket.bind, socket.socket.send


def connect_to_loopback(self, address):
    if self.family != socket.AF_UNIX and address[0] not in _LOOPBACK_HOSTS:
        raise OSError(f"{address[0]} is not a loopback address")
    _connect(self, address)


def bind_to_loopback(self, address):
    _bind(self, address if self.family == socket.AF_UNIX else ("127.0.0.1", address[1]))


def send_and_record(self, data, *flags):
    byte_count = _send(self, data, *flags)
    with Path(os.environ["SITE_TRAFFIC_DIRECTORY"], str(os.getpid())).open("ab") as record:
        record.write(data[:byte_count])
    return byte_count


socket.socket.connect = connect_to_loopback
socket.socket.bind = bind_to_loopback
if "SITE_TRAFFIC_DIRECTORY" in os.environ and "--client" in sys.orig_argv:
    socket.socket.send = send_and_record
