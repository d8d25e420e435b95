"""`pane profile`: a flame graph of one process of a gateway on this host."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import msgspec

from gateway.commands.connecting import add_url, connect
from gateway.runtime.errors import UsageError
from gateway.runtime.launch import CHILDREN
from gateway.runtime.logs import printable
from probes.kernel import command_of, identity_of
from probes.stacks import find_py_spy, is_denial

GRACE_S = 15  # for py-spy to attach and to draw


class _Process(msgspec.Struct):
    process: str
    pid: int
    identity: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--seconds", type=int, default=10, metavar="N", help="time to sample (default: 10)")
    parser.add_argument("--process", choices=CHILDREN, default="relay", help="which one (default: relay)")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: pane-PROCESS.svg")


def run(arguments: argparse.Namespace) -> None:
    output: Path = arguments.output or Path(f"pane-{arguments.process}.svg")
    if not 1 <= arguments.seconds <= 3600:
        raise UsageError("bad value for --seconds: it must be from 1 to 3600")
    if output.is_dir() or not output.parent.is_dir():
        raise UsageError(f"bad value for --output: {output} is not a file in an existing folder")
    graph = _record(_local_pid(arguments.url, arguments.process), arguments.seconds)
    try:
        output.write_bytes(graph)
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error}") from error
    print(f"Wrote {output}; open it in a browser.")


def _local_pid(url: str, name: str) -> int:
    """The gateway may be on another host or in a container, where its pid means some other process."""
    with connect(url) as gateway:
        processes = gateway.admin("processes", list[_Process])
    for told in processes:
        is_here = told.identity is not None and told.identity == identity_of(told.pid)
        if told.process == name and is_here and command_of(told.pid)[-2:] == ["-m", f"gateway.{name}"]:
            return told.pid
    raise UsageError(
        f"the {name} process of {url} is not visible here; run this on its Linux host, inside its container"
    )


def _record(pid: int, seconds: int) -> bytes:
    py_spy = find_py_spy()
    if py_spy is None:
        raise UsageError("py-spy was not found; pip install py-spy")
    with tempfile.TemporaryDirectory(prefix="pane-profile-") as folder:
        graph = Path(folder, "graph.svg")
        # --nonblocking loses the native frames, but never pauses the process, so no request is delayed.
        options = ["--nonblocking", "--idle", "--threads", f"--duration={seconds}", f"--output={graph}"]
        try:
            done = subprocess.run(
                [py_spy, "record", f"--pid={pid}", *options],
                capture_output=True,
                errors="replace",
                timeout=seconds + GRACE_S,
            )
        except (subprocess.TimeoutExpired, OSError) as error:
            raise UsageError(f"py-spy failed: {error}") from error
        if graph.exists() and graph.stat().st_size:
            return graph.read_bytes()
    if is_denial(done.stderr):
        raise UsageError("py-spy is denied ptrace; run this as root, and in a container add SYS_PTRACE")
    raise UsageError(f"py-spy drew no graph: {printable(done.stderr.strip()[:300])}")
