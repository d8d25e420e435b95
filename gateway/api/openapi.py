"""The OpenAPI description of the trainer's routes."""

import re
from importlib.metadata import version
from typing import Any

import msgspec

from gateway.api.operations import OPERATIONS, Error, Json, Operation

_REFERENCE = "#/components/schemas/{name}"


def document() -> Json:
    schemas: Json = {}

    def schema_of(kind: Any) -> Json:
        (schema,), components = msgspec.json.schema_components(
            [kind], schema_hook=_array, ref_template=_REFERENCE
        )
        schemas.update(components)
        return schema

    def content_of(kind: Any) -> Json:
        return {kind: {}} if isinstance(kind, str) else {"application/json": {"schema": schema_of(kind)}}

    def described(path: str, operation: Operation) -> Json:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
            for name in re.findall(r"{(\w+)}", path)
        ]
        if operation.query:
            schema_of(operation.query)
            for name, schema in schemas[operation.query.__name__]["properties"].items():
                parameters.append({"name": name, "in": "query", "schema": schema})
        responses = {
            "200": {"description": "Done", "content": content_of(operation.reply)},
            "default": {"description": "Refused; the message names the cause", "content": content_of(Error)},
        }
        entry: Json = {"summary": operation.summary, "parameters": parameters, "responses": responses}
        if operation.body:
            entry["requestBody"] = {"content": content_of(operation.body)}
        if path == "/health":
            entry["security"], responses["503"] = [], responses["200"] | {"description": "Failing"}
        return entry

    paths: Json = {}
    for route, operation in OPERATIONS.items():
        method, path = route.split()
        paths.setdefault(path, {})[method.lower()] = described(path, operation)
    key = {"type": "http", "scheme": "bearer", "description": "PANE_ADMIN_KEY, if the gateway has one"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Pane: the trainer's routes", "version": version("pane-gateway")},
        "security": [{"adminKey": []}, {}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"adminKey": key}},
    }


def _array(kind: type) -> Json:
    return {"type": "array", "items": {"type": "number"}}  # NumPy's, the only type that msgspec lacks
