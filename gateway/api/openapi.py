"""The OpenAPI description of the trainer's routes, derived from their declarations."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import msgspec

from gateway.api.shapes import Json
from gateway.http.routes import TrainerRoute

_REFERENCE = "#/components/schemas/{name}"


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: None
    code: str


class Error(msgspec.Struct):
    error: ErrorDetail


def document(routes: Iterable[TrainerRoute]) -> Json:
    schemas: Json = {}

    def schema_of(kind: Any) -> Json:
        (schema,), components = msgspec.json.schema_components(
            [kind], schema_hook=_array, ref_template=_REFERENCE
        )
        schemas.update(components)
        return schema

    def content_of(kind: Any) -> Json:
        return {kind: {}} if isinstance(kind, str) else {"application/json": {"schema": schema_of(kind)}}

    def described(route: TrainerRoute) -> Json:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
            for name in route.param_convertors
        ]
        if route.query:
            schema_of(route.query)
            for name, schema in schemas[route.query.__name__]["properties"].items():
                parameters.append({"name": name, "in": "query", "schema": schema})
        responses = {
            "200": {"description": "Done", "content": content_of(route.reply)},
            "default": {"description": "Refused; the message names the cause", "content": content_of(Error)},
        }
        entry: Json = {"summary": route.summary, "parameters": parameters, "responses": responses}
        if route.body:
            entry["requestBody"] = {"content": content_of(route.body)}
        if not route.rule.needs_key:
            entry["security"] = []
        for status, meaning in route.other_statuses.items():
            responses[str(status)] = responses["200"] | {"description": meaning}
        return entry

    paths: Json = {}
    for route in routes:
        if route.summary:
            paths.setdefault(route.path_format, {})[route.method.lower()] = described(route)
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
