"""What the supervisor tells each of its children."""

import os
import socket

import msgspec

from gateway.runtime.settings import Settings
from probes.board import Board

BACKLOG = 8192  # connections that wait to be accepted
CHILDREN = ("recorder", "api", "relay")  # in the order that they start


class Launch(msgspec.Struct):
    """Sent as one line on the child's standard input. As arguments, the keys in it would be visible to `ps`."""

    name: str
    log_name: str
    settings: Settings
    run_dir: str
    listener_fd: int
    board_fd: int
    stacks_fd: int
    claim_fd: int  # holds the database's lock, even if a child outlives the supervisor

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.listener_fd, self.board_fd, self.stacks_fd, self.claim_fd

    def socket_path(self, name: str) -> str:
        return os.path.join(self.run_dir, f"{name}.sock")

    def listener(self) -> socket.socket:
        return socket.socket(fileno=self.listener_fd)

    def board(self) -> Board:
        return Board(self.board_fd, CHILDREN)
