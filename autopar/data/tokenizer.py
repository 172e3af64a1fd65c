"""The job's tokenizer and chat template, loaded only when a row needs them."""

import os
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autopar.config.files import read_text
from autopar.config.job import Job
from autopar.data.clock import Clock
from autopar.data.images import JobProcessor
from autopar.data.template import ChatTemplate
from autopar.errors import InputError, one_line, suggest
from autopar.graph.cache import digest
from autopar.models.images import image_family, reads_images
from autopar.models.source import source_of
from autopar.weights.companions import tokenizer_name, tokenizer_revision

_WAY_OUT = "set data.tokenizer to a folder or hub id that has one, or give input_ids rows"


class TokenizerNotLoadedError(Exception):
    """Loading may take long and ask the hub, so it is left to a caller that holds no lock."""


class JobTokenizer:
    def __init__(self, job: Job, date: str | None = None) -> None:
        self._job, self.clock = job, Clock(date)
        self._loaded: Any = None
        self._stop_ids: frozenset[int] = frozenset()
        self._templates: dict[tuple[str, str], ChatTemplate] = {}
        self.digest: str | None = None  # once it is loaded
        self.image_family = image_family(job) if reads_images(job) else None

    @property
    def loaded(self) -> Any:
        if self._loaded is None:
            raise TokenizerNotLoadedError
        return self._loaded

    @cached_property
    def processor(self) -> JobProcessor:
        assert self.image_family is not None
        return JobProcessor(self._job, self.image_family, self.loaded)

    def load(self) -> Any:
        """The Transformers tokenizer, with `data.chat_template` in place of its own."""
        if self._loaded is not None:
            return self._loaded
        name, revision = self._name(), tokenizer_revision(self._job)
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        except Exception as error:
            raise InputError(
                f"cannot load a tokenizer from {name} ({one_line(error)}); {_WAY_OUT}"
            ) from error
        # From a config alone, Transformers builds a tokenizer that knows no words.
        if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < 2:
            raise InputError(f"{name} has no tokenizer; {_WAY_OUT}")
        if stated := self._job.data.chat_template:
            tokenizer.chat_template = _template_text(stated, tokenizer.chat_template)
        # A preset's ids may be ordinary words of another model's tokenizer.
        stated_ids = {tokenizer.eos_token_id, *self._model_stop_ids(name, revision)}
        self._stop_ids = frozenset(stated_ids & tokenizer.added_tokens_decoder.keys())
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else tokenizer.get_vocab()
        marks = [str(tokenizer.special_tokens_map), sorted(self._stop_ids)]
        self.digest = digest([version("transformers"), rules, marks, tokenizer.chat_template])
        self._loaded = tokenizer
        return tokenizer

    def template(self, tools: Any, has_images: bool = False) -> ChatTemplate:
        """The template for a row. Some tokenizers have another for tools, and some processors for images."""
        tokenizer, mark = self.loaded, self.processor.mark if has_images else ""
        own = self.processor.chat_template if has_images and not self._job.data.chat_template else None
        try:
            source = own or tokenizer.get_chat_template(tools=tools)
        except ValueError:
            raise InputError(
                f"the row is a conversation, but the tokenizer of {tokenizer.name_or_path} has "
                "no chat template; set data.chat_template, or give text, or a prompt and a completion"
            ) from None
        if (source, mark) not in self._templates:
            dated = self.clock.put_into(source)
            self._templates[source, mark] = ChatTemplate(tokenizer, dated, self._stop_ids, mark)
        return self._templates[source, mark]

    def _name(self) -> str:
        if name := tokenizer_name(self._job):
            return name
        model = self._job.model
        raise InputError(
            f"the rows need a tokenizer, and {model.name or model.pretrained_model_name_or_path} "
            f"comes without one; {_WAY_OUT}"
        )

    def _model_stop_ids(self, name: str, revision: str | None) -> list[int]:
        """The ids that end `generate`: the generation config's or, without one, the model config's."""
        from transformers import GenerationConfig

        model, ids = self._job.model, None
        with suppress(OSError, ValueError):
            ids = GenerationConfig.from_pretrained(name, revision=revision).eos_token_id
        if ids is None and not model.name:
            config: dict[str, Any] = source_of(model).config | model.config_overrides
            ids = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
        return [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]


def _template_text(stated: str, own: str | dict[str, str] | None) -> str:
    """`data.chat_template` is a file, the name of one of the tokenizer's templates, or a template."""
    named = own if isinstance(own, dict) else {"default": own} if own else {}
    if stated in named:
        return named[stated]
    is_file = os.path.isfile(stated)
    text = read_text(Path(stated), "data.chat_template") if is_file else stated
    if "{{" in text or "{%" in text:
        return text
    if is_file:
        raise InputError(
            f"data.chat_template {stated} holds no Jinja; give a file such as chat_template.jinja"
        )
    raise InputError(
        f"data.chat_template {stated[:200]!r} is no file and no Jinja text. "
        f"Of the tokenizer's own templates, {suggest(stated, named)}"
    )
