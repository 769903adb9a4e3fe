"""The OpenAPI document, written from the route table."""

import inspect
from http import HTTPStatus
from typing import Any

import msgspec

from cellq_core import __version__
from cellq_gateway.routing import JSON, Route

_REFERENCE = "#/components/schemas/{name}"

Schema = dict[str, Any]


def describe(table: list[Route]) -> Schema:
    routes = [route for route in table if route.documented]
    shapes = [
        shape
        for route in routes
        for shape in (
            route.query,
            route.body,
            route.answers,
            route.api.error_shape,
            *route.also_answers.values(),
        )
        if shape not in (None, bytes)
    ]
    found, components = msgspec.json.schema_components(shapes, ref_template=_REFERENCE)
    schemas = dict(zip(shapes, found, strict=True))
    paths: dict[str, Schema] = {}
    for route in routes:
        operations = paths.setdefault(route.path.replace("*}", "}"), {})
        operations[route.method.lower()] = _operation(route, schemas, components)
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


def _operation(route: Route, schemas: dict[Any, Schema], components: Schema) -> Schema:
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n\n")
    responses: Schema = {}
    for status, shape in {route.status: route.answers, **route.also_answers}.items():
        responses[str(status)] = {"description": HTTPStatus(status).phrase}
        if status not in (101, 204):
            responses[str(status)]["content"] = {route.media_type: {"schema": schemas.get(shape, {})}}
    failure = {JSON: {"schema": schemas[route.api.error_shape]}}
    operation: Schema = {
        "operationId": route.handler.__name__,
        "tags": [route.handler.__module__.split(".")[2]],
        "summary": summary,
        "parameters": _parameters(route, schemas, components),
        "responses": responses | {"default": {"description": "An error", "content": failure}},
        "security": [] if route.needs == "public" else [{"key": []}, *[{"token": []}] * route.takes_tokens],
    }
    if description:
        operation["description"] = description
    if route.body is bytes:
        raw = {"schema": {"type": "string", "format": "binary"}}
        operation["requestBody"] = {"required": True, "content": {"application/octet-stream": raw}}
    elif route.body:
        schema = schemas[route.body]
        required = bool(_resolve(schema, components).get("required", True))
        operation["requestBody"] = {"required": required, "content": {JSON: {"schema": schema}}}
    return operation


def _parameters(route: Route, schemas: dict[Any, Schema], components: Schema) -> list[Schema]:
    text = {"type": "string", "minLength": 1}
    query = _resolve(schemas[route.query], components) if route.query else {"properties": {}}
    return [
        *({"name": name, "in": "path", "required": True, "schema": text} for name in route.params),
        *(
            {"name": name, "in": "query", "required": name in query["required"], "schema": _not_null(schema)}
            for name, schema in query["properties"].items()
        ),
        *(
            {"name": name, "in": "header", "description": meaning, "schema": text}
            for name, meaning in route.headers.items()
        ),
    ]


def _resolve(schema: Schema, components: Schema) -> Schema:
    resolved: Schema = components[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    return resolved


def _not_null(schema: Schema) -> Schema:
    """A query cannot say null: it leaves the parameter out."""
    choices = [choice for choice in schema.get("anyOf", ()) if choice != {"type": "null"}]
    return choices[0] if len(choices) == 1 else schema
