"""All that a user's program can rely on in a tree of Pane's code, as facts about named things.

    {"client": {"Client.finish": ["requires session_id", "reward defaults to None", ...], ...}, "routes": ...}

`python -m tests.released.surface` writes the facts of the released commit to surface.json.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from gateway.client import Client
from gateway.simulator import Options, running
from tests.released import release
from tests.support.gateway import eventually
from tests.support.metrics import Scrape

PINNED = Path(__file__).with_name("surface.json")
HELLO = [{"role": "user", "content": "Hello"}]
MODEL_REQUESTS = {
    "chat/completions": {"messages": HELLO},
    "completions": {"prompt": "Hello"},
    "messages": {"messages": HELLO, "max_tokens": 99},
    "messages/count_tokens": {"messages": HELLO},
    "responses": {"input": "Hello"},
    "models": None,
}


def surface_of(tree, folder):
    found = python_surface(tree) | {"errors": error_codes(tree)}
    # With room for one byte, retention removes each session that finishes, and so shows its metric's labels.
    with (
        running(Options()) as sim,
        release.gateway_from(tree, folder, sim.url, "--retention-bytes=1") as gateway,
    ):
        found["routes"] = trainer_routes(gateway.get("/openapi.json"))
        # The OpenAPI document of the release does not give this reply's fields.
        process = gateway.get("/admin/processes")[0]
        found["routes"]["GET /admin/processes reply[]"] += [f"always has {key}" for key in process]
        found["model routes"] = model_routes(gateway, sim)
        found["metrics"] = metrics(gateway, sim)
    return {
        part: {name: sorted(set(facts)) for name, facts in sorted(things.items())}
        for part, things in found.items()
    }


def python_surface(tree):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PANE_")}
    command = [sys.executable, "-P", Path(__file__).with_name("python_surface.py")]
    return json.loads(subprocess.check_output(command, env=env | {"PYTHONPATH": str(tree)}))


def error_codes(tree):
    """Read from the source, because many of them take a crash or an overload to provoke."""
    source = "".join(path.read_text() for path in (tree / "gateway").rglob("*.py"))
    found = defaultdict(list)
    for status, code in re.findall(r'Refusal\(\s*([\w.]+),\s*"(\w+)"', source):
        found[code] += [f"has the status {status}"] if status.isdigit() else []
    for code in re.findall(r'PaneError\(\s*(?:\w+|f?".*"),\s*"(\w+)"', source):
        found[code].append("is raised by the client")
    return found


def trainer_routes(document):
    found = defaultdict(list)

    def walk(name, schema, is_request, within=()):
        facts = found[name]
        if (reference := schema.get("$ref")) and reference not in within:
            target = document["components"]["schemas"][reference.rpartition("/")[2]]
            walk(name, target, is_request, (*within, reference))
        if "type" in schema:
            facts.append(f"may be of type {schema['type']}")
        if is_request and "default" in schema:
            facts.append(f"defaults to {json.dumps(schema['default'])}")
        facts += [f"may be {json.dumps(value)}" for value in schema.get("enum", ())]
        facts += [f"{'requires' if is_request else 'always has'} {key}" for key in schema.get("required", ())]
        parts = [(name, option) for option in schema.get("anyOf", ())]
        parts += [(f"{name}.{key}", part) for key, part in schema.get("properties", {}).items()]
        parts += [(f"{name}[{place}]", part) for place, part in enumerate(schema.get("prefixItems", ()))]
        parts += [(f"{name}[]", schema.get("items")), (f"{name}.*", schema.get("additionalProperties"))]
        for part_name, part in parts:
            if isinstance(part, dict):
                walk(part_name, part, is_request, within)

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {re.sub(r'{.*?}', '{id}', path)}"
            for parameter in operation.get("parameters", ()):
                if parameter["in"] == "query":
                    walk(f"{route} query.{parameter['name']}", parameter["schema"], True)
                    found[route] += [f"requires {parameter['name']}"] * parameter.get("required", False)
            sides = {"body": operation.get("requestBody", {}), "reply": operation["responses"]["200"]}
            for side, message in sides.items():
                for media_type, content in message.get("content", {}).items():
                    found[route].append(f"has a {side} of {media_type}")
                    walk(f"{route} {side}", content.get("schema", {}), side == "body")
    refusal = document["paths"]["/sessions"]["post"]["responses"]["default"]
    walk("any refusal", refusal["content"]["application/json"]["schema"], False)
    return found


def model_routes(gateway, sim):
    found = {}
    for prefix in ("", "/sessions/routes"):
        for route, body in MODEL_REQUESTS.items():
            method, path = "POST" if body else "GET", f"{prefix}/v1/{route}"
            reply = gateway.http.request(method, path, json=body and body | {"model": sim.options.model})
            found[f"{method} {path}"] = [f"answers with {key}" for key in reply.raise_for_status().json()]
    return found


def metrics(gateway, sim):
    """A counter shows its labels only once it has counted, so this first gives each something to count."""
    with Client(gateway.url) as client, client.session() as session:
        answer = gateway.chat(session.id, HELLO).json()["choices"][0]["message"]
        samples = client.samples(session.id)
        client.logprob_check(samples, [sample.logprobs for sample in samples])
        asked = [*HELLO, answer, {"role": "user", "content": "Go on"}]
        answer = gateway.chat(session.id, asked).json()["choices"][0]["message"]
        sim.script(fault="no_logprobs")
        gateway.chat(session.id, [*asked[:2], {"role": "user", "content": "Edited"}, answer, *HELLO])
        session.finish(1.0)
    eventually(lambda: Scrape(gateway)("pane_retention_removed_total"))
    found = {}
    for family in Scrape(gateway).families:
        labels = [f"has the label {label}" for sample in family.samples for label in sample.labels]
        found[family.name] = [f"is a {family.type}", *labels]
    return found


def as_text(surface):
    """JSON with one line for each thing."""
    parts = []
    for part, things in surface.items():
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(facts)}" for name, facts in things.items())
        parts.append(f"{json.dumps(part)}: {{\n{lines}\n}}")
    return "{\n" + ",\n".join(parts) + "\n}\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        PINNED.write_text(as_text(surface_of(release.extract(Path(scratch)), Path(scratch, "run"))))
