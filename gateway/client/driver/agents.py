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
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from gateway.client.environment import environment_for

Agent = Callable[["AgentSession", Any], Any] | str | Sequence[str]

_STDERR_SHOWN = 500


@dataclass(frozen=True, slots=True)
class AgentSession:
    """What an agent needs to call the model. `base_url` ends in /v1."""

    id: str
    base_url: str
    api_key: str = field(repr=False)
    model: str
    harness_url: str | None = None


async def call(function: Callable[..., Any], threads: Executor, *arguments: Any) -> Any:
    """A plain function runs in a thread, since it may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    result = await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)
    return await result if inspect.isawaitable(result) else result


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
            raise ChildProcessError(
                f"the command ended with status {status}: {ended.stderr[-_STDERR_SHOWN:].strip()}"
            )
        return ended
