"""A JSON Schema of the job file, for editors. It is generated from the sections, and accepts their short forms."""

from collections.abc import Callable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from .job import Job
from .sections import PROMPT_FILES
from .speculation import Strategy

_NUMBER = r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_BOOLEAN = r"^([Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF|[Tt]rue|[Ff]alse)$"
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def job_schema() -> dict[str, Any]:
    schema = Job.model_json_schema(schema_generator=_YamlSchemaGenerator)
    # YAML reads a heading with nothing under it as null.
    schema["properties"] = {
        name: {"anyOf": [section, {"type": "null"}]} for name, section in schema["properties"].items()
    }
    for key, target in PROMPT_FILES.items():
        description = f"A file that holds prompt.{target}."
        schema["$defs"]["Prompt"]["properties"][key] = {"type": "string", "description": description}
    path = {"type": "string", "description": "A file that holds the schema."}
    schema["$defs"]["Sampling"]["properties"]["json_schema"]["anyOf"].append(path)
    return {
        "$schema": _YamlSchemaGenerator.schema_dialect,
        **schema,
        "title": "Redraft job",
        "description": "A Redraft job file.",
    }


class _YamlSchemaGenerator(GenerateJsonSchema):
    """YAML 1.1 and 1.2 disagree on whether `1e-3` and `yes` are text, so the schema accepts both readings."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        # pydantic leaves a bound that follows a validator under its own name.
        return {_BOUNDS.get(key, key): value for key, value in super().generate_inner(schema).items()}

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return {**super().str_schema(schema), "type": ["string", "number"]}

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return {**super().int_schema(schema), "type": ["integer", "string"], "pattern": _NUMBER}

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return {**super().float_schema(schema), "type": ["number", "string"], "pattern": _NUMBER}

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": ["boolean", "string"], "pattern": _BOOLEAN}

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        full = super().function_before_schema(schema)
        return full if "properties" in full else _with_short_forms(full, schema["function"]["function"])

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        full = super().model_schema(schema)
        inner = schema["schema"]
        if schema["cls"] is not Strategy:  # the command line can supply any key of a section
            full.pop("required", None)
        return _with_short_forms(full, inner["function"]["function"]) if inner["type"] == "function-before" else full


def _with_short_forms(full: JsonSchemaValue, convert: Callable[[Any], Any]) -> JsonSchemaValue:
    """Add the short forms that the validator `convert` accepts, which are found by trying them on it."""
    from_text = _converted(convert, "text")
    if isinstance(from_text, list | tuple) and "items" in full:
        return {"anyOf": [full, full["items"]]}
    if isinstance(from_text, dict):
        return {"anyOf": [full, {"type": "string"}]}
    words = [word for word in (True, False, "none") if _converted(convert, word) != word]
    if True in words:
        words.append("on")
    if False in words:
        words.append("off")
    return {"anyOf": [full, {"enum": words}]} if words else full


def _converted(convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        return convert(value)
    except (ValueError, TypeError):
        return value
