"""Write the job's JSON Schema and the tables of docs/job.md, from its classes and the options' registry.

A test keeps both current.
"""

import json
import re
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from autopar.config.job import Job
from autopar.config.starter import SCHEMA_PATH
from scripts.job_reference import meanings, with_current_tables

MANUAL = Path(__file__).parents[1] / "docs" / "job.md"
# With a unit, in quotes or with underscores; the loader has the last word on such text.
_SPELLED_NUMBER = {"type": "string", "pattern": r"^\s*[-+]?\.?\d"}


class _AsWritten(GenerateJsonSchema):
    """Describes the spellings that the loader takes, rather than the values that it makes of them."""

    def int_schema(self, schema: Any) -> Any:
        return {"anyOf": [super().int_schema(schema), _SPELLED_NUMBER]}

    def float_schema(self, schema: Any) -> Any:
        return {"anyOf": [super().float_schema(schema), _SPELLED_NUMBER]}

    def bool_schema(self, schema: Any) -> Any:
        return {"anyOf": [{"type": "boolean"}, _in_any_case(["true", "false", "yes", "no", "on", "off"])]}

    def literal_schema(self, schema: Any) -> Any:
        return {"anyOf": [super().literal_schema(schema), _in_any_case(schema["expected"])]}

    def function_wrap_schema(self, schema: Any) -> Any:
        """Only the plan's keys have such a validator."""
        several = super().function_wrap_schema(schema)
        auto = [{"enum": ["auto", None]}, _in_any_case(["auto"])]
        return {"anyOf": [several["items"], several | {"minItems": 1}, *auto]}

    def model_schema(self, schema: Any) -> Any:
        tree = super().model_schema(schema)
        for name, field in schema["cls"].model_fields.items():
            if meaning := meanings().get((schema["cls"].__name__, name)):
                tree["properties"][name]["description"] = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", meaning)
            for alias in getattr(field.validation_alias, "choices", ()):
                tree["properties"][alias] = tree["properties"][name]
        return tree

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _in_any_case(words: list[Any]) -> dict[str, str]:
    spelled = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in str(word)) for word in words)
    return {"type": "string", "pattern": f"^({'|'.join(spelled)})$"}


def schema_text() -> str:
    schema = Job.model_json_schema(schema_generator=_AsWritten)
    about = {"$schema": _AsWritten.schema_dialect, "title": "autopar job", "description": "See docs/job.md."}
    return json.dumps(about | schema | about, separators=(",", ":")) + "\n"


if __name__ == "__main__":
    SCHEMA_PATH.write_text(schema_text())
    MANUAL.write_text(with_current_tables(MANUAL.read_text()))
