"""The one constraint on an answer's form, among the spellings of OpenAI, vLLM and SGLang."""

from typing import Any

from router.api.http.body import check_structure
from router.api.http.errors import ApiError
from router.api.openai.schema import GenerationRequest, ResponseFormat, StructuredOutputs
from router.text.chat import Constraint

_KINDS: dict[str, Any] = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "grammar",
}
_NESTED_KINDS: dict[str, Any] = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
}


def constraint_of(request: GenerationRequest) -> Constraint | None:
    found = _given(request, _KINDS, "")
    if request.response_format:
        found += _of_format(request.response_format)
    if request.structured_outputs:
        found += _of_structured_outputs(request.structured_outputs)
    if len(found) > 1:
        first, second = found[0].field, found[1].field
        raise ApiError(400, f"{second} cannot be combined with {first}: give one of them", second)
    for constraint in found:
        # JSON inside a string has escaped the check of the body.
        if constraint.kind == "json_schema" and isinstance(constraint.value, str):
            check_structure(constraint.value.encode(), constraint.field, constraint.field)
    return found[0] if found else None


def _given(fields: object, kinds: dict[str, Any], prefix: str) -> list[Constraint]:
    return [
        Constraint(kind, value, prefix + name)
        for name, kind in kinds.items()
        if (value := getattr(fields, name)) is not None
    ]


def _of_format(format: ResponseFormat) -> list[Constraint]:
    field = "response_format.json_schema.schema"
    schema = format.json_schema.schema if format.json_schema else None
    if schema is None and format.schema is not None:
        field, schema = "response_format.schema", format.schema
    if schema is not None:
        if format.type == "text":
            raise ApiError(400, f"{field} needs the type json_schema", "response_format.type")
        return [Constraint("json_schema", schema, field)]
    if format.type == "json_schema":
        raise ApiError(400, f"{field} is required", field)
    return [Constraint.json_object("response_format")] if format.type == "json_object" else []


def _of_structured_outputs(outputs: StructuredOutputs) -> list[Constraint]:
    found = _given(outputs, _NESTED_KINDS, "structured_outputs.")
    if outputs.json_object:
        found.append(Constraint.json_object("structured_outputs.json_object"))
    if not found:
        message = f"structured_outputs needs one of {', '.join(_NESTED_KINDS)} and json_object"
        raise ApiError(400, message, "structured_outputs")
    return found
