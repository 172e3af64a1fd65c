"""A bundle is a job's generated modeling file and its metadata. This checks, writes and removes it."""

import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from autopar.codegen.modeling import Modeling
from autopar.codegen.render import render
from autopar.codegen.spec import (
    MODELING_FILE,
    CodegenSpec,
    as_launched,
    named_folder,
    portable_name,
    project_codegen_spec,
)
from autopar.config.files import write_atomically
from autopar.config.job import Job
from autopar.errors import AutoparError, AutoparWarning, InputError
from autopar.models.source import presets
from autopar.parallel.blueprint import blueprint_of
from autopar.plan.workload import workload_of

FORMAT_VERSION = 2
METADATA_FILE = "metadata.json"
_LOCK_FILE = ".lock"
_LOCK_TIMEOUT_S = 120
_DISCARD = "`autopar codegen generate JOB --force`"


class KeptFileError(InputError):
    """The modeling file holds, or may hold, a user's work."""


@dataclass(frozen=True)
class Drift:
    """How the files differ from what the job would generate."""

    text: str | None  # The modeling file's text, if there is one.
    stale: str | None = None  # Why the file no longer matches the job.
    edited: str | None = None  # Why the file may hold a user's work, and must be kept.

    @property
    def problems(self) -> list[str]:
        return ["is missing"] if self.text is None else [why for why in (self.edited, self.stale) if why]


@dataclass(frozen=True)
class Bundle:
    """What a job would generate now, which may differ from the files on disk."""

    spec: CodegenSpec
    text: str
    format_1_text: str  # The same, but its blocks have no `entries`.

    @property
    def path(self) -> Path:
        return Path(self.spec.target["folder"]) / MODELING_FILE

    def drift(self) -> Drift:
        found = self._compare()
        if found.problems and self.path.parent.is_dir():
            with _locked(self.path.parent):  # another process may be between the two files
                return self._compare()
        return found

    def write(self, force: bool = False) -> bool:
        """Brings the files up to date, and returns whether anything had to be written."""
        found = self._refresh(force)
        if found.edited and not force:
            raise KeptFileError(f"{self.path} {found.edited}, so it is kept; {_DISCARD} replaces it")
        return bool(found.problems)

    def to_run(self) -> Modeling:
        """Returns the code to train with: the user's edited file, or else the generated text."""
        try:
            found = self._refresh(force=False)
        except InputError as error:
            if not (found := self.drift()).edited:
                message = f"{error}; the generated code runs without being saved"
                warnings.warn(message, AutoparWarning, stacklevel=2)
        if not found.edited or found.text is None:
            return Modeling(self.text, str(self.path))
        if found.stale:
            raise KeptFileError(
                f"{self.path} {found.edited}, and {found.stale}. Copy what you want to keep and run "
                f"{_DISCARD}, or train without the file with --set codegen=false"
            )
        message = (
            f"{self.path} was edited by hand and runs as it is; `verify` and `estimate` do not see the edit"
        )
        lacks_entries = self.text != self.format_1_text and "entries=" not in found.text
        if lacks_entries and self.spec.parallel_dims["sequence_parallel"]:
            message += (
                ". Its blocks have no `entries`, so they save their whole input and take more memory than "
                f"estimated; make your edit again after {_DISCARD}"
            )
        warnings.warn(message, AutoparWarning, stacklevel=2)
        return Modeling(found.text, str(self.path), is_edited=True)

    def _refresh(self, force: bool) -> Drift:
        """Rewrites stale files, unless they were edited. Returns how they differed before."""
        found = self._compare()
        if not found.problems:
            return found
        with _locked(self.path.parent):
            found = self._compare()
            if found.problems and (force or not found.edited):
                metadata = {
                    "version": FORMAT_VERSION,
                    "signature": self.spec.signature,
                    "file_sha256": _sha256(self.text),
                    "spec": self.spec.to_dict(),
                }
                write_atomically(self.path, self.text)
                write_atomically(self.path.with_name(METADATA_FILE), json.dumps(metadata, indent=2) + "\n")
        return found

    def _compare(self) -> Drift:
        text, metadata = _read(self.path), _read_metadata(self.path.parent)
        if text is None:
            return Drift(None)
        edited = None if text == self.text else _why_kept(text, metadata)
        if isinstance(metadata, str):
            return Drift(
                text, "cannot be matched to the job" if edited else f"has metadata that {metadata}", edited
            )
        if edited and self._is_of_this_job_in_format_1(metadata):
            return Drift(text, None, edited)
        if metadata["signature"] != self.spec.signature:
            changed = _changed_keys(metadata["spec"], self.spec.to_dict())
            return Drift(
                text, f"is stale: the job changed in {', '.join(changed) or 'its signature'}", edited
            )
        if metadata["file_sha256"] != _sha256(self.text):
            return Drift(text, "is stale: autopar now generates other code for this job", edited)
        return Drift(text, None, edited)

    def _is_of_this_job_in_format_1(self, metadata: dict[str, Any]) -> bool:
        """Such code still gives the right gradients, so an edit of it may run."""
        if metadata["version"] != 1 or metadata["file_sha256"] != _sha256(self.format_1_text):
            return False
        # The presets have gained fields since then, which is no change of the job.
        return metadata["signature"] == self.spec.signature or (
            self.spec.source["model_id"] in presets()
            and _changed_keys(metadata["spec"], self.spec.to_dict()) == ["source.config_sha256"]
        )


def bundle_of(job: Job) -> Bundle:
    spec, job = project_codegen_spec(job), as_launched(job)
    title = " ".join(filter(None, (portable_name(spec), f"({spec.source['architecture']})")))
    blueprint = blueprint_of(workload_of(job))
    bare = {kind: tuple(replace(b, entries=()) for b in blocks) for kind, blocks in blueprint.blocks.items()}
    return Bundle(spec, render(job, blueprint, title), render(job, replace(blueprint, blocks=bare), title))


def clean(job: Job, force: bool = False) -> list[Path]:
    """Removes the bundle's own files, and returns their paths. The job's model need not load."""
    folder = named_folder(job) or Path(project_codegen_spec(job).target["folder"])
    if not folder.is_dir():
        return []
    files = [folder / MODELING_FILE, folder / METADATA_FILE]
    with _locked(folder):
        text = _read(files[0])
        why = None if force or text is None else _why_kept(text, _read_metadata(folder))
        if why and text != _generated_text(job):
            raise KeptFileError(
                f"{files[0]} {why}, so it is kept; `autopar codegen clean JOB --force` removes it"
            )
        files = [path for path in files if path.exists()]
        for path in (*files, folder / _LOCK_FILE):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise InputError(f"cannot remove {path}: {error.strerror}") from None
    with suppress(OSError):  # they stay if they hold anything else
        folder.rmdir()
        folder.parent.rmdir()
    return files


def _generated_text(job: Job) -> str | None:
    with suppress(InputError):
        return bundle_of(job).text
    return None


def _why_kept(text: str, metadata: dict[str, Any] | str) -> str | None:
    if isinstance(metadata, str):
        return f"may have been edited by hand (its {METADATA_FILE} {metadata})"
    return None if _sha256(text) == metadata["file_sha256"] else "was edited by hand"


def _changed_keys(old: Any, new: Any, prefix: str = "") -> list[str]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [prefix[:-1]] if old != new else []
    keys = [key for key in new | old if prefix or key != "target"]
    return [found for key in keys for found in _changed_keys(old.get(key), new.get(key), f"{prefix}{key}.")]


def _read(path: Path) -> str | None:
    """Reads a file, or returns None if it is absent. Line ends are normalised, as git may change them."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _read_metadata(folder: Path) -> dict[str, Any] | str:
    """Returns the bundle's metadata, or a phrase that says what is wrong with it."""
    text = _read(folder / METADATA_FILE)
    if text is None:
        return "is missing"
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        tree = json.loads(text)
        if tree["version"] > FORMAT_VERSION:
            return f"is in format {tree['version']}, from a newer autopar"
        if [type(tree[key]) for key in ("signature", "file_sha256", "spec")] == [str, str, dict]:
            return tree
    return "is damaged"


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / _LOCK_FILE, timeout=_LOCK_TIMEOUT_S))
        except Timeout:
            raise AutoparError(
                f"another process has held {folder / _LOCK_FILE} for {_LOCK_TIMEOUT_S} s; try again later"
            ) from None
        except (OSError, NotImplementedError):
            pass  # a read-only folder, or a file system without locks: each write is still atomic
        yield
