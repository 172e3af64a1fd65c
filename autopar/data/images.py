"""A row's images: finding their files, and putting them through the model's processor."""

import base64
import hashlib
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from autopar.compat.hugging_face import auto_image_processor
from autopar.config.job import Job
from autopar.errors import InputError, one_line
from autopar.graph.cache import digest
from autopar.models.configs import load_config
from autopar.models.images import ImageFamily, patches_per_token
from autopar.weights.companions import processor_source

# Pillow reads some other formats, such as EPS, by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")


@dataclass(frozen=True)
class ImageFile:
    """An encoded image, as the data's index keeps it."""

    where: str  # The row, and which of its images this is.
    path: str | None
    content: bytes | None  # For an image that the data holds itself.
    sha256: str

    def decoded(self) -> Any:
        content = self.content if self.path is None else _read(self.path, self.where)
        if content is None or hashlib.sha256(content).hexdigest() != self.sha256:
            raise InputError(f"{self.where} has changed since the run began; restore it, or start a new run")
        return _decoded(content, self.where)


@dataclass(frozen=True)
class RowImage:
    file: ImageFile
    text: str  # What the processor puts in the place of the chat template's mark.
    tokens: int  # The image tokens in that text.
    patches: int  # The tokens that pass through the tower.


@dataclass(frozen=True)
class Pixels:
    """The part of a processor that turns images into the model's arguments. It travels to the ranks."""

    image_processor: Any
    options: dict[str, Any]
    token_id: int
    token_types_key: str

    def of_images(self, images: list[Any]) -> Any:
        return self.image_processor(images, **self.options, return_tensors="np")

    def of_batch(self, files: Sequence[ImageFile], input_ids: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the keys that the processor would add to a batch with these images."""
        made = self.of_images([file.decoded() for file in files])
        pixels = {key: made[key] for key in ("pixel_values", "image_grid_thw") if key in made}
        return pixels | {self.token_types_key: (input_ids == self.token_id).astype(np.int64)}


class JobProcessor:
    """The processor of a model that can train on images. It is loaded only when a row has one."""

    def __init__(self, job: Job, family: ImageFamily, tokenizer: Any) -> None:
        self._job, self._family, self._tokenizer = job, family, tokenizer
        self._texts: dict[tuple[int, int], str] = {}  # By an image's size, on which alone its tokens depend.

    @cached_property
    def _config(self) -> Any:
        return load_config(self._job.model)

    @cached_property
    def _loaded(self) -> Any:
        import transformers

        name, revision = processor_source(self._job)
        whole = getattr(transformers, self._family.processor)
        # A video processor needs torchvision, and no row has a video.
        parts = {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])}
        options = {"revision": revision, "trust_remote_code": False}
        try:
            # With Pillow on every machine, the pixels do not depend on whether torchvision is installed.
            images = auto_image_processor().from_pretrained(name, backend="pil", **options)
            loaded = type(whole.__name__, (whole,), parts).from_pretrained(  # type: ignore[attr-defined]
                name, image_processor=images, tokenizer=self._tokenizer, **options
            )
        except Exception as error:
            raise InputError(
                f"cannot load the model's processor from {name} ({one_line(error)}); "
                "set data.tokenizer to a folder or hub id that has the model's tokenizer and processor"
            ) from error
        if list(loaded.image_token_ids) != [self.token_id]:
            raise InputError(
                f"the tokenizer's image token is {loaded.image_token_ids[0]}, and the model's is "
                f"{self.token_id}; set data.tokenizer to the model's own"
            )
        return loaded

    @property
    def token_id(self) -> int:
        return int(self._config.image_token_id)

    @property
    def mark(self) -> str:
        """What a chat template writes for an image."""
        return str(self._loaded.image_token)

    @property
    def chat_template(self) -> str | None:
        """The processor's own, which may know images where the tokenizer's does not."""
        own = self._loaded.chat_template
        return own.get("default") if isinstance(own, dict) else own

    @cached_property
    def pixels(self) -> Pixels:
        options = dict(getattr(self._loaded, "images_kwargs", {}))
        return Pixels(self._loaded.image_processor, options, self.token_id, self._family.token_types_key)

    @property
    def digest(self) -> str:
        settings = self._loaded.image_processor.to_json_string()
        sizes = [getattr(self._loaded, "image_seq_length", None), patches_per_token(self._config)]
        return digest([settings, self.chat_template, sizes, self.token_id])

    def read(self, given: Any, number: int, where: str, folder: Path | None) -> RowImage:
        """Reads a row's image in full, so that a damaged one is found before training."""
        name = f"image {number}"
        path, content = _located(given, name, folder)
        name += f" ({path})" if path else ""
        encoded = content if content is not None else _read(str(path), name)
        text = self._text_for(_decoded(encoded, name), name)
        tokens = text.count(self._tokenizer.convert_ids_to_tokens(self.token_id))
        file = ImageFile(f"{where}: {name}", path, content, hashlib.sha256(encoded).hexdigest())
        return RowImage(file, text, tokens, tokens * patches_per_token(self._config))

    def _text_for(self, image: Any, name: str) -> str:
        if image.size not in self._texts:
            pixels = self.pixels
            try:
                self._texts[image.size] = self._loaded.replace_image_token(pixels.of_images([image]), 0)
            except Exception as error:
                raise InputError(f"the processor refused {name}: {one_line(error)}") from error
        return self._texts[image.size]


def _located(given: Any, name: str, folder: Path | None) -> tuple[str | None, bytes | None]:
    """Returns an image's absolute path, or else its bytes. An object is as `datasets` or OpenAI write it."""
    if isinstance(given, dict):
        given = given.get("bytes") or given.get("path") or given.get("url")
    if isinstance(given, bytes):
        return None, given
    if not isinstance(given, str) or not given.strip():
        raise InputError(f"{name} must be a file's path, not {given!r:.40}")
    scheme = given.partition(":")[0].lower()
    if scheme == "data":
        try:
            return None, base64.b64decode(given.partition(";base64,")[2])
        except ValueError as error:
            raise InputError(f"{name} is a data URI that is not base64 ({error})") from None
    if scheme == "file":
        given = unquote(urlsplit(given).path)
    elif "://" in given:
        raise InputError(
            f"{name} is a URL ({given:.80}), which is never fetched; download it and give its path"
        )
    if folder is None and not os.path.isabs(given):
        raise InputError(
            f"{name} is the path {given:.200}, but a hub dataset has no folder; use a local copy"
        )
    return str(Path(folder or "", given)), None


def _read(path: str, name: str) -> bytes:
    if not os.path.isfile(path):
        raise InputError(f"{name} is no file; a relative path starts at the data file's folder")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None


def _decoded(content: bytes, name: str) -> Any:
    """Returns an upright RGB image, as Transformers loads one."""
    from PIL import Image, UnidentifiedImageError
    from transformers.image_utils import load_image

    try:
        return load_image(Image.open(io.BytesIO(content), formats=_FORMATS))
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image; save it as one of {', '.join(_FORMATS)}") from None
    except Exception as error:
        raise InputError(f"cannot decode {name}: {one_line(error)}") from error


def stamp_of(paths: Sequence[str]) -> str:
    """Changes when one of these files may have. A missing file raises OSError."""
    hashed = hashlib.sha256()
    for status in map(os.stat, paths):
        hashed.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns};".encode())
    return hashed.hexdigest()
