"""The registry of columns: what is stored, and clients and gateways that know different fields."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import zstandard

import gateway
from gateway.client.arrow import ArrowReader
from gateway.client.sample import sample_from
from storage import codec
from storage.rows import Text, Turn

# Every field that version 0.1.0 sends. Never add to it: a client must go on reading this.
RELEASED = {
    "sample_id": "turn.1",
    "session_id": "rollout",
    "group": None,
    "label": "main",
    "trace_ids": ["turn"],
    "reward": 1.0,
    "turn_rewards": [None],
    "may_lack_turns": False,
    "token_ids": [7, 8],
    "loss_mask": [0, 1],
    "logprobs": [0.0, -0.5],
    "weight_versions": [-1, 3],
    "loss_weights": [0.0, 1.0],
    "turn_spans": [[1, 2, 0]],
    "position_ids": None,
    "segments": None,
}

# Run where the registry has one more entry. Prints that column as the client gets it.
WITH_A_NEW_COLUMN = """
import json, sys
import numpy as np
from gateway.api.arrow_stream import stream_of
from gateway.client.arrow import ArrowReader
from gateway.client.sample import sample_from
from gateway.http.json import encode
from gateway.training.sample import Sample

released, sent = json.load(sys.stdin)
arrays = {name: getattr(sample_from(released), name) for name in
          ("token_ids", "loss_mask", "logprobs", "weight_versions", "loss_weights")}
samples = [Sample(**released | arrays, added=each and np.array(each, np.int16)) for each in sent]
[(_, _, rows)] = ArrowReader().feed(b"".join(stream_of([("rollout", {}, samples)])))
ways = {"arrow": rows, "json": json.loads(encode(samples)), "older gateway": [released]}
print(encode({way: [sample_from(row).added for row in rows] for way, rows in ways.items()}).decode())
"""


def through_arrow(row):
    """Where Arrow would infer another type than the gateway's, the type is given."""
    items = {"token_ids": pa.int32(), "loss_mask": pa.uint8(), "position_ids": pa.int32()}
    types = {name: pa.list_(item) for name, item in items.items()}
    batch = pa.record_batch({name: pa.array([value], types.get(name)) for name, value in row.items()})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch, custom_metadata={"session_id": "rollout", "left_out": "{}"})
    [(_, _, [read])] = ArrowReader().feed(sink.getvalue().to_pybytes())
    return read


@pytest.mark.parametrize("carry", [dict, through_arrow])
@pytest.mark.parametrize("unknown", [{}, {"from_a_newer_gateway": [[1, 2], [3, 4]]}])
def test_the_client_reads_the_released_fields_and_ignores_unknown_ones(carry, unknown):
    sample = sample_from(carry(RELEASED | unknown))
    read = {name: np.asarray(getattr(sample, name)).tolist() for name in RELEASED}
    assert read == RELEASED | {"position_ids": [0, 1]}


@pytest.mark.parametrize("missing", RELEASED)
def test_a_sample_without_a_released_field_is_refused(missing):
    with pytest.raises((KeyError, TypeError), match=missing):
        sample_from({name: value for name, value in RELEASED.items() if name != missing})


def test_one_entry_takes_a_new_column_to_the_client(tmp_path):
    registry = shutil.copytree(Path(gateway.__file__).parent, tmp_path / "gateway") / "columns.py"
    entry = "    added: Annotated[NDArray[np.int16] | None, Column(np.int16, dimensions=3)] = None\n"
    registry.write_text(registry.read_text().replace("    position_ids:", entry + "    position_ids:"))
    (tmp_path / "storage").symlink_to(Path(codec.__file__).parent)
    sent = [None, np.arange(12).reshape(2, 3, 2).tolist(), None, [[[5, 6, 7]]]]
    printed = subprocess.check_output(
        [sys.executable, "-c", WITH_A_NEW_COLUMN], input=json.dumps([RELEASED, sent]), text=True, cwd=tmp_path
    )
    assert json.loads(printed) == {"arrow": sent, "json": sent, "older gateway": [None]}


def test_the_stored_bytes_of_tokens_never_change():
    turn = Turn(trace_id="turn", session_id="rollout", exchange_id="call")
    blob = codec.encode_turn(turn, codec.NewTokens([0x0102], [0x030405], [-0.5]), Text([], {}), None).tokens
    counts, ids, logprobs = "01000000" * 3, "0205 0104 0003 0000", "000000000000e0bf"
    assert zstandard.decompress(blob) == bytes.fromhex(counts + ids + logprobs)


def test_the_registry_loads_no_other_module_of_the_project():
    code = "import sys, gateway.columns; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name for name in loaded if name.partition(".")[0] in ("gateway", "storage", "probes")}
    assert ours == {"gateway", "gateway.columns"}
