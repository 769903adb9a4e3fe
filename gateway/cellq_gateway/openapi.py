"""The OpenAPI document, written from the route table."""

from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import NODEFAULT

from cellq_core import __version__
from cellq_core.api.forms import Field, Members
from cellq_gateway.routing import JSON, Route
from cellq_gateway.scopes import takes_tokens

_REFERENCE = "#/components/schemas/{name}"

Schema = dict[str, Any]


def describe(table: list[Route]) -> Schema:
    # The table's own order depends on that of imports.
    routes = sorted((route for route in table if route.documented), key=lambda r: (r.path, r.method))
    answers = [shape for route in routes for shape in (route.answers, *route.also_answers.values()) if shape]
    bodies = [route.body.shape for route in routes if route.body and not route.body.is_upload]
    shapes = [*answers, *bodies, *(route.api.error_shape for route in routes)]
    found, components = msgspec.json.schema_components(shapes, ref_template=_REFERENCE)
    schemas = dict(zip(shapes, found, strict=True))
    for schema in components.values():
        # Generators of clients take a field with a default for one that is always there.
        for described in schema.get("properties", {}).values():
            described.pop("default", None)
    paths: dict[str, Schema] = {}
    for route in routes:
        operations = paths.setdefault(route.path, {})
        operations[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "cellq", "version": __version__, "description": "A state server for AI agents."},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer", "description": "Needed once a key exists."},
                "token": {"type": "apiKey", "in": "query", "name": "token", "description": "Reads one cell."},
            },
        },
    }


def _operation(route: Route, schemas: dict[Any, Schema]) -> Schema:
    summary, _, description = route.description.partition("\n\n")
    responses: Schema = {}
    for status, shape in {route.status: route.answers, **route.also_answers}.items():
        responses[str(status)] = {"description": HTTPStatus(status).phrase}
        if status not in (101, 204):
            responses[str(status)]["content"] = {route.media_type: {"schema": schemas.get(shape, {})}}
    failure = {JSON: {"schema": schemas[route.api.error_shape]}}
    operation: Schema = {
        "operationId": route.name,
        "tags": [route.tag],
        "summary": summary,
        "parameters": _parameters(route),
        "responses": responses | {"default": {"description": "An error", "content": failure}},
        "security": [] if route.needs == "public" else [{"key": []}, *[{"token": []}] * takes_tokens(route)],
    }
    if description:
        operation["description"] = description
    if route.body and route.body.is_upload:
        raw = {"schema": {"type": "string", "format": "binary"}}
        operation["requestBody"] = {"required": True, "content": {"application/octet-stream": raw}}
    elif route.body and route.body.fields:
        required = any(field.default is NODEFAULT for field in route.body.fields)
        content = {JSON: {"schema": schemas[route.body.shape]}}
        operation["requestBody"] = {"required": required, "content": content}
    return operation


def _parameters(route: Route) -> list[Schema]:
    text = {"type": "string", "minLength": 1}
    return [
        *({"name": name, "in": "path", "required": True, "schema": text} for name in route.params),
        *map(_in_query, route.query.fields if route.query else ()),
        *(
            {"name": name, "in": "header", "description": meaning, "schema": text}
            for name, meaning in route.headers.items()
        ),
    ]


def _in_query(field: Field) -> Schema:
    if field.hint == Members:
        meaning = f"Each member is a parameter of its own, whose name starts with `{field.label}.`"
        names = {"pattern": f"^{field.label}\\."}
        members = {"type": "object", "propertyNames": names, "additionalProperties": {"type": "string"}}
        return {
            "name": field.label,
            "in": "query",
            "description": meaning,
            "explode": True,
            "schema": members,
        }
    schema = msgspec.json.schema(field.codec.shape)
    if (value := schema.get("items", schema)).get("type") == "string":
        value.setdefault("minLength", 1)
    if field.default not in (NODEFAULT, None, "", []):
        schema["default"] = field.default
    return {"name": field.label, "in": "query", "required": field.default is NODEFAULT, "schema": schema}
