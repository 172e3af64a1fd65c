"""The job's tokenizer, loaded only when a row needs it."""

from functools import cached_property
from importlib.metadata import version
from typing import Any

from autopar.config.job import Job
from autopar.errors import InputError, one_line
from autopar.graph.cache import digest
from autopar.weights.companions import tokenizer_name

_WAY_OUT = "set data.tokenizer to a folder or hub id that has one, or give input_ids rows"


class JobTokenizer:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.digest: str | None = None  # once it is loaded

    @cached_property
    def loaded(self) -> Any:
        from transformers import AutoTokenizer

        name = self._name()
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            raise InputError(
                f"cannot load a tokenizer from {name} ({one_line(error)}); {_WAY_OUT}"
            ) from error
        # From a config alone, Transformers builds a tokenizer that knows no words.
        if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < 2:
            raise InputError(f"{name} has no tokenizer; {_WAY_OUT}")
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else tokenizer.get_vocab()
        marks = str(tokenizer.special_tokens_map)
        self.digest = digest([version("transformers"), rules, marks, tokenizer.chat_template])
        return tokenizer

    def has_digest(self, expected: str) -> bool:
        return self.loaded is not None and self.digest == expected

    def _name(self) -> str:
        if name := tokenizer_name(self._job):
            return name
        model = self._job.model
        raise InputError(
            f"the rows need a tokenizer, and {model.name or model.pretrained_model_name_or_path} "
            f"comes without one; {_WAY_OUT}"
        )
