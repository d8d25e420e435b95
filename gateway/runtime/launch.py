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
    harness_fd: int | None = None  # the relay's second listener

    @property
    def descriptors(self) -> tuple[int, ...]:
        all_fds = self.listener_fd, self.board_fd, self.stacks_fd, self.claim_fd, self.harness_fd
        return tuple(fd for fd in all_fds if fd is not None)

    def socket_path(self, name: str) -> str:
        return os.path.join(self.run_dir, f"{name}.sock")

    def listener(self) -> socket.socket:
        return socket.socket(fileno=self.listener_fd)

    def harness_listener(self) -> socket.socket | None:
        return None if self.harness_fd is None else socket.socket(fileno=self.harness_fd)

    def board(self) -> Board:
        return Board(self.board_fd, CHILDREN)
