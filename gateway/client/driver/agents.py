"""Calling the user's agent, be it a function, a coroutine function or a command line."""

import asyncio
import contextlib
import inspect
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from gateway.client.environment import environment_for

Agent = Callable[["AgentSession", Any], Any] | str | Sequence[str]

_STDERR_SHOWN_CHARS = 500


@dataclass(frozen=True, slots=True)
class AgentSession:
    """What an agent needs to call the model. `base_url` ends in /v1."""

    id: str
    base_url: str
    api_key: str = field(repr=False)
    model: str
    harness_url: str | None = None


async def call(function: Callable[..., Any], *arguments: Any) -> tuple[Any, BaseException | None]:
    """What the function returns, or else what it raises. A plain function runs in a thread, since it may block."""
    try:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments), None
        result, error = await asyncio.wrap_future(_in_thread(function, arguments))
        return (await result if inspect.isawaitable(result) else result), error
    # Left uncaught, an agent's SystemExit or KeyboardInterrupt would stop the driver's event loop.
    except (Exception, SystemExit, KeyboardInterrupt) as failure:
        return None, failure


def _in_thread(
    function: Callable[..., Any], arguments: tuple[Any, ...]
) -> "Future[tuple[Any, BaseException | None]]":
    """Each call gets a daemon thread. In a pool, an agent that hangs would hold up later rollouts and the exit."""
    ended: Future[tuple[Any, BaseException | None]] = Future()
    ended.set_running_or_notify_cancel()

    def work() -> None:
        try:
            ended.set_result((function(*arguments), None))
        except BaseException as error:  # as a result, since an asyncio future never wakes for a StopIteration
            ended.set_result((None, error))

    threading.Thread(target=work, name="pane-agent", daemon=True).start()
    return ended


def own_copy(task: Any) -> Any:
    """An agent that appends to its task's messages must not write into the prompt of its group's other members.

    Only plain containers are copied, since a task may also hold a lock, a connection or a large image.
    """
    if type(task) is dict:
        return {key: own_copy(value) for key, value in task.items()}
    return type(task)(map(own_copy, task)) if type(task) in (list, tuple) else task


class Command:
    """`{task}` in an argument, and the variable PANE_TASK, hold the task: a text as it is, anything else as JSON."""

    def __init__(self, line: str | Sequence[str]) -> None:
        self._arguments = shlex.split(line) if isinstance(line, str) else [os.fspath(each) for each in line]
        if not self._arguments or shutil.which(self._arguments[0]) is None:
            raise ValueError(f"The agent {line!r} names no program that can be run.")

    async def run(
        self, session: AgentSession, task: Any, workers: list[dict[str, Any]]
    ) -> "subprocess.CompletedProcess[str]":
        text = task if isinstance(task, str) else json.dumps(task)
        arguments = [each.replace("{task}", text) for each in self._arguments]
        variables = environment_for(session.id, session.base_url, session.api_key, workers)
        variables |= {"PANE_TASK": text, "OPENAI_MODEL": session.model, "ANTHROPIC_MODEL": session.model}
        # Files, since a server that the agent leaves running would hold a pipe open.
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            process = await asyncio.create_subprocess_exec(
                *arguments,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
            try:
                status = await process.wait()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
            out.seek(0)
            err.seek(0)
            ended = subprocess.CompletedProcess(arguments, status, out.read(), err.read())
        if status:
            last_words = ended.stderr[-_STDERR_SHOWN_CHARS:].strip()
            raise ChildProcessError(f"the command ended with status {status}: {last_words}")
        return ended
