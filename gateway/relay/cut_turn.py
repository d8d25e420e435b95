"""What a cut turn takes along to its next attempt, under `--cut-turns continue`."""

from typing import NamedTuple

from gateway.dialects.restream import Shown, shown_in
from gateway.engines.protocol import Engine, PartialTurn
from gateway.fleet.slot import Slot
from gateway.fleet.worker import Worker
from gateway.ipc.calls import AttemptFacts
from gateway.ipc.helpers import in_helper

_LIGHT_STREAM_BYTES = 128 << 10  # a pause may cut a thousand streams at once


class CutTurn(NamedTuple):
    begun: PartialTurn
    spans: list[tuple[int, int]]  # each try's version, and where its tokens end
    shown: Shown | None
    first: AttemptFacts  # of the try that had the prompt built
    workers: tuple[Worker, ...]


def has_one_known_version(slot: Slot) -> bool:
    state = slot.worker.state_for(slot.model)
    is_doubted = slot.unannounced or state.unannounced or state.doubt or slot.worker.state.unexplained_pause
    return not (is_doubted or slot.frozen or slot.later_version is not None)


def extended(
    earlier: CutTurn | None, begun: PartialTurn, shown: Shown | None, facts: AttemptFacts, worker: Worker
) -> CutTurn:
    span = (facts.weight_version, len(begun.token_ids))
    if earlier is None:
        return CutTurn(begun, [span], shown, facts, (worker,))
    if len(begun.token_ids) == len(earlier.begun.token_ids):
        return earlier
    return earlier._replace(begun=begun, spans=[*earlier.spans, span], workers=(*earlier.workers, worker))


async def read_cut_stream(
    session_id: str, engine: Engine, received: list[bytes], chunks_shown: int
) -> tuple[PartialTurn | None, Shown | None]:
    stream, shown_bytes = b"".join(received), sum(map(len, received[:chunks_shown]))
    if len(stream) <= _LIGHT_STREAM_BYTES:
        return _read(type(engine), stream, shown_bytes)
    return await in_helper(session_id, _read, type(engine), stream, shown_bytes)


def _read(engine: type[Engine], stream: bytes, shown_bytes: int) -> tuple[PartialTurn | None, Shown | None]:
    try:
        return engine.progress_in(stream), shown_in(stream[:shown_bytes]) if shown_bytes else None
    except ValueError:
        return None, None
