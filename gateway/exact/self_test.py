"""What has been proved about one worker's chat template, by asking the worker."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from gateway.engines.client import EngineError, GateClosed
from gateway.engines.protocol import Misread, Renderer
from gateway.exact import probe_messages
from gateway.exact.probe_messages import Message
from gateway.exact.turn_boundary import Declined, TurnBoundary

T = TypeVar("T")

RETRY_S = 2.0  # before a proof that got no answer is tried again
MAX_PROOFS = 512
MAX_SHAPES = 4096


class Shape(NamedTuple):
    """All that a turn boundary may depend on, apart from the texts."""

    after_call: bool
    roles: tuple[str, ...]
    with_tools: bool
    template_arguments: bytes = b"{}"
    chat_only: bytes = b"{}"  # keys that the chat route shows the template and `render` cannot


PLAIN_SHAPES = {"user turns": Shape(False, ("user",), False), "tool turns": Shape(True, ("tool",), True)}


class Failure(NamedTuple):
    cause: str
    of_echo: bool  # the engine did not take the ids, which a self-test can show to be the worker's fault


class TemplateProofs:
    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self._proofs: dict[object, asyncio.Task[Any]] = {}
        self._unanswered_at: dict[object, float] = {}
        self.audit_due_at: dict[int, float] = {}  # by shape's hash; infinite once an audit has passed
        self.failed_shapes: dict[int, Failure] = {}  # these get no more bridges
        self._faults: dict[str, str | None] | None = None  # of the last self-test

    def blame(self, shape: int, failure: Failure) -> None:
        if len(self.failed_shapes) >= MAX_SHAPES:
            del self.failed_shapes[next(iter(self.failed_shapes))]
        self.failed_shapes[shape] = failure
        self.audit_due_at.clear()  # the other shapes may have the same fault

    def _forget(self) -> None:
        self._proofs.clear()
        self.audit_due_at.clear()

    async def self_test(self) -> dict[str, str | None]:
        """For user turns and for tool turns, why they cannot be bridged, or None. Raises GateClosed."""
        if self._faults is None:
            self._faults = await self._test_plain_shapes()
        # A repeat runs beside the proofs in use, so that no turn waits for it unless its outcome differs.
        elif (faults := await (repeat := TemplateProofs(self.renderer))._test_plain_shapes()) != self._faults:
            self._faults, self._proofs, self._unanswered_at = faults, repeat._proofs, repeat._unanswered_at
            self.audit_due_at.clear()
            self.failed_shapes = {
                shape: each for shape, each in self.failed_shapes.items() if not each.of_echo
            }
        return self._faults

    async def _test_plain_shapes(self) -> dict[str, str | None]:
        faults: dict[str, str | None] = dict.fromkeys(PLAIN_SHAPES)
        for name, shape in PLAIN_SHAPES.items():
            try:
                await self.boundary(shape)
                await self.misread(shape.template_arguments)
            except GateClosed:
                raise
            except (Declined, EngineError) as error:
                faults[name] = str(error)
        return faults

    async def marker(self) -> list[int]:
        return await self._once("marker", self._prove_ids_are_taken)

    async def needs_token_route(self) -> bool:
        """Whether the chat route ignores given ids, which must then go by the token route."""
        return await self._once("chat takes ids", self._why_ids_are_ignored) is not None

    async def why_no_token_route(self) -> str | None:
        return await self._once("token route", self._why_no_token_route)

    async def image_token(self) -> int:
        token = await self._once("image token", self.renderer.image_token)
        if token is None:
            raise Declined("the engine has no route that takes both ids and images")
        return token

    async def misread(self, template_arguments: bytes) -> Misread:
        """Whether the reasoning that exact tokens keep in the prompt would mislead the engine's parser."""
        prove = functools.partial(self._prove_misread, msgspec.json.decode(template_arguments))
        return await self._once(("misread", template_arguments), prove)

    async def boundary(self, shape: Shape) -> TurnBoundary:
        return await self._once(shape, functools.partial(self._prove_boundary, shape))

    async def _once(self, key: object, prove: Callable[[], Awaitable[T]]) -> T:
        """Shares one proof among all who need it, and remembers how it came out."""

        async def attempt() -> T:
            try:
                return await prove()
            except GateClosed:
                self._proofs.pop(key, None)  # this says nothing of the worker, so it is not remembered
                raise
            except EngineError as error:
                if error.refused:
                    raise Declined(f"the self-test failed: {error}") from error
                self._unanswered_at[key] = time.monotonic()
                raise

        if self._unanswered_at.get(key, float("inf")) < time.monotonic() - RETRY_S:
            del self._unanswered_at[key]
            self._proofs.pop(key, None)
        if key not in self._proofs:
            if len(self._proofs) >= MAX_PROOFS:
                self._forget()
            self._proofs[key] = asyncio.create_task(attempt())
        proof = self._proofs[key]
        if not proof.done():
            await asyncio.wait([proof])  # unlike awaiting it, this never cancels it
        if error := proof.exception():
            raise error.with_traceback(None)
        result: T = proof.result()
        return result

    async def _prove_ids_are_taken(self) -> list[int]:
        ids = await self.renderer.tokenize(probe_messages.MARKER)
        fault = await self._once("chat takes ids", self._why_ids_are_ignored)
        if fault and (other_fault := await self.why_no_token_route()):
            raise Declined(f"{fault}, and {other_fault}")
        if len(ids) < 6:
            raise Declined("the tokenizer does not split text into words")
        return ids[2:]  # the first may merge with what stands before it

    async def _why_ids_are_ignored(self) -> str | None:
        ids = await self.renderer.tokenize(probe_messages.MARKER)
        return await self.renderer.why_ids_are_ignored(ids, [probe_messages.OPENING])

    async def _why_no_token_route(self) -> str | None:
        ids = await self.renderer.tokenize(probe_messages.MARKER)
        return await self.renderer.why_no_token_route(ids, [probe_messages.OPENING])

    async def _prove_misread(self, arguments: dict[str, Any]) -> Misread:
        messages = [probe_messages.OPENING, probe_messages.assistant([]), probe_messages.OPENING]
        marker, ids = await self.marker(), await self._render(messages, arguments, None)
        ends = probe_messages.marker_ends(ids, marker)
        if len(ends) != len(messages) or await self.needs_token_route():  # derender's parser sees no prompt
            return Misread()
        return await self.renderer.misreads_kept_reasoning(ids, ends[1] - len(marker), arguments)

    async def _prove_boundary(self, shape: Shape) -> TurnBoundary:
        """Holds a few rendered probe messages against a longer conversation that went through the chat route."""
        marker = await self.marker()
        arguments = msgspec.json.decode(shape.template_arguments)
        tools = {"tools": [probe_messages.PROBE_TOOL]} if shape.with_tools else {}
        turn = probe_messages.assistant([probe_messages.PROBE_CALL] if shape.after_call else [])
        following = [probe_messages.marked(role) for role in shape.roles]
        messages = [probe_messages.OPENING, turn, *following]

        real = await self._render_in_chat(shape, messages, arguments | tools)
        ends = probe_messages.marker_ends(real, marker)
        for shown_tools in (None, [probe_messages.PROBE_TOOL]) if tools else (None,):
            render = functools.partial(self._render, arguments=arguments, tools=shown_tools)
            short = await render(messages)
            short_ends = probe_messages.marker_ends(short, marker)
            if len(ends) != len(messages) or len(short_ends) != len(messages):
                continue
            if real[ends[1] :] == short[short_ends[1] :]:
                break
        else:
            raise Declined(
                "the template renders these messages differently in a longer conversation, or not at all"
            )

        # A template that moves a message up, as some do with system messages, would leave it out of the bridge.
        relabelled = [
            probe_messages.OPENING,
            probe_messages.assistant([probe_messages.PROBE_CALL] if shape.after_call else [], "Other"),
        ]
        other = await render([*relabelled, *following])
        if not short_ends[0] <= probe_messages.first_difference(short, other) < short_ends[1]:
            raise Declined("the template does not keep these messages in their order")

        closer = short[short_ends[0]]
        thinking = turn | dict.fromkeys(("reasoning", "reasoning_content"), probe_messages.MARKER)
        thought = await render([probe_messages.OPENING, thinking, *following])
        alone = await render([probe_messages.OPENING, turn], generation_prompt=False)
        # For some models an engine writes the generation prompt whether it is asked to or not.
        shows_last = alone != await render([probe_messages.OPENING, turn])
        return TurnBoundary(
            between=short[short_ends[1] : short_ends[2] - len(marker) - 2],
            if_last=alone[probe_messages.marker_ends(alone, marker)[-1] :] if alone and shows_last else [],
            last_is_unseen=bool(alone) and not shows_last,
            closer=closer if await self._is_visible(closer) else None,
            after_call=shape.after_call,
            answers_call=shape.after_call and shape.roles[0] == "tool",
            needs_tools=shown_tools is not None,
            keeps_reasoning=len(probe_messages.marker_ends(thought, marker)) > len(messages),
        )

    async def _render_in_chat(self, shape: Shape, messages: list[Message], keys: dict[str, Any]) -> list[int]:
        keys = keys | msgspec.json.decode(shape.chat_only)
        *richer, plainest = probe_messages.histories(shape.with_tools or shape.after_call)
        for history in richer:
            try:
                return await self.renderer.chat_prompt(keys | {"messages": [*history, *messages]})
            except EngineError as error:
                if not error.refused:
                    raise
        return await self.renderer.chat_prompt(keys | {"messages": [*plainest, *messages]})

    async def _render(
        self, messages: list[Message], arguments: dict[str, Any], tools: Any, generation_prompt: bool = True
    ) -> list[int]:
        """No ids if the template will not have these messages."""
        try:
            return (
                await self.renderer.render(messages, arguments, tools, generation_prompt=generation_prompt)
            ).ids
        except EngineError as error:
            if error.refused:
                return []
            raise

    async def _is_visible(self, token: int) -> bool:
        try:
            return bool((await self.renderer.detokenize([token])).strip())
        except EngineError as error:
            if error.refused:
                return False
            raise  # or a passing fault would be remembered as part of the proof
