"""The types of `sampling.json_schema` and `sampling.regex`, which give an answer a fixed shape."""

from typing import Annotated

from pydantic import Field, JsonValue

JsonSchema = dict[str, JsonValue]
Regex = Annotated[str, Field(min_length=1)]
