"""The companion files of a model's weights: its tokenizer, chat template and generation settings."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autopar.compat.hugging_face import DERIVED_FROM_MODEL_CONFIG, hub_snapshot
from autopar.config.job import RANDOM_WEIGHTS, Job
from autopar.models.source import ModelSource, hub_refusal, source_of

_TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*.jinja")
_TOKENIZER_FILES = (
    "tokenizer*",
    "tokenization_*.py",
    "*_tokens.json",
    "special_tokens_map.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "tekken.json",
)
_GENERATION_FILE = "generation_config.json"
_PROCESSOR_FILES = "*processor_config.json"
# A config's `auto_map` names the code files. They are copied for other readers, and never run.
_MODEL_FILES = (
    _GENERATION_FILE,
    "configuration_*.py",
    "modeling_*.py",
    "*processing_*.py",
)
COMPANION_FILES = (*_TOKENIZER_FILES, *_TEMPLATE_FILES, *_MODEL_FILES, _PROCESSOR_FILES)


@dataclass(frozen=True)
class Companions:
    tokenizer: Path | None = None  # The folder of the tokenizer that the rows went through.
    model: Path | None = None  # The folder of the base's processor and generation settings.
    chat_template: str | None = None  # The one that was trained with, if it is not the tokenizer's.
    stop_ids: tuple[int, ...] = ()  # The tokens that ended the learned turns.

    def write(self, folder: Path, skeleton: Any) -> None:
        _copy(self.tokenizer, _TOKENIZER_FILES, folder)
        _copy(self.model or self.tokenizer, _MODEL_FILES, folder)
        _copy(self.tokenizer if _has_processor(self.tokenizer) else self.model, (_PROCESSOR_FILES,), folder)
        if self.chat_template is None:
            _copy(self.tokenizer, _TEMPLATE_FILES, folder)
        else:
            (folder / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")
            _edit(folder / "tokenizer_config.json", lambda tree: tree.pop("chat_template", None))
        if (generation := getattr(skeleton, "generation_config", None)) is not None:
            if not (folder / _GENERATION_FILE).exists():
                generation.to_json_file(folder / _GENERATION_FILE)
            if self.stop_ids:
                _edit(folder / _GENERATION_FILE, self._add_stop_ids)

    def _add_stop_ids(self, settings: dict[str, Any]) -> None:
        stated = settings.get("eos_token_id")
        known = [stated] if isinstance(stated, int) else stated or []
        if missing := [each for each in self.stop_ids if each not in known]:
            settings["eos_token_id"] = [*known, *missing]
            settings.pop(DERIVED_FROM_MODEL_CONFIG, None)


def download(source: ModelSource, *weights: str) -> Path:
    """Downloads a hub model's config, companion files and these `weights`, and returns their folder."""
    try:
        return Path(
            hub_snapshot(
                source.name,
                revision=source.commit,
                allow_patterns=["config.json", *weights, *COMPANION_FILES],
                ignore_patterns=["original/*", "onnx/*"],
            )
        )
    except Exception as error:
        raise hub_refusal(source.name, error, source.commit) from error


def tokenizer_revision(job: Job) -> str | None:
    """The commit to load `tokenizer_name` at, where the tokenizer is that of the job's hub model."""
    name = job.model.pretrained_model_name_or_path
    return source_of(job.model).commit if name and tokenizer_name(job) == name else None


def tokenizer_name(job: Job) -> str | None:
    """The folder or hub id whose tokenizer the job's rows go through."""
    weights = None if job.model.weights == RANDOM_WEIGHTS else job.model.weights
    if name := job.data.tokenizer or weights:
        return str(Path(name).parent) if Path(name).is_file() else name
    if job.model.pretrained_model_name_or_path:
        source = source_of(job.model)
        if source.folder or source.hub_id:
            return str(source.folder or source.hub_id)
        if Path(source.name).name == "config.json":
            return str(Path(source.name).parent)
    return None


def processor_source(job: Job) -> tuple[str | None, str | None]:
    """Returns the folder or hub id of the job's processor, and its commit. It is the one that is saved.

    That is the tokenizer's, unless `data.tokenizer` is a folder without a processor.
    """
    name = tokenizer_name(job)
    if job.data.tokenizer and name and Path(name).is_dir() and not _has_processor(Path(name)):
        job = job.model_copy(update={"data": job.data.model_copy(update={"tokenizer": None})})
    return tokenizer_name(job) or name, tokenizer_revision(job)


def _has_processor(folder: Path | None) -> bool:
    return folder is not None and any(folder.glob(_PROCESSOR_FILES))


def companions_folder(job: Job, weights: Path | None) -> Path | None:
    """Returns the folder of the tokenizer that the job trains with, or else that of the `weights`."""
    from huggingface_hub import try_to_load_from_cache

    name = tokenizer_name(job)
    if name is None or (weights and not job.data.tokenizer):
        return weights
    if Path(name).is_dir():
        return Path(name)
    with suppress(ValueError):  # it is no hub id either, so no row has needed it
        for file in ("tokenizer_config.json", "tokenizer.json"):
            if isinstance(
                cached := try_to_load_from_cache(name, file, revision=tokenizer_revision(job)), str
            ):
                return Path(cached).parent
    return weights


def _copy(source: Path | None, patterns: tuple[str, ...], folder: Path) -> None:
    if source is None:
        return
    for path in {path for pattern in patterns for path in source.glob(pattern) if path.is_file()}:
        target = folder / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def _edit(path: Path, change: Callable[[dict[str, Any]], Any]) -> None:
    """Rewrite a copied JSON file if `change` changes it. One that cannot be read stays as the base has it."""
    try:
        before = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return
    after = dict(before)
    change(after)
    if after != before:
        path.write_text(json.dumps(after, indent=2) + "\n")
