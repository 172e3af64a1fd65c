"""Tiny vision-language models, their processors, and rows with images."""

import json

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.helpers.families import FAMILIES

_MARKS = ["<s>", "</s>", "<end>", "<bot>", "<open>", "<close>", "<picture>", "<video>"]
_FIRST_MARK = 257  # After the bytes and the one merge.
IMAGE_TOKEN = _FIRST_MARK + _MARKS.index("<picture>")
_TEXT = {"vocab_size": 269, "eos_token_id": _FIRST_MARK + 1}
_PATCHES = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 2}
_QWEN = {"image_token_id": IMAGE_TOKEN, "video_token_id": IMAGE_TOKEN + 1}
_QWEN_TOWER = _PATCHES | {"depth": 2, "num_heads": 2}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}

VISION = {
    "gemma3": {
        "text_config": FAMILIES["gemma3_text"] | _TEXT | {"sliding_window": 3},  # Shorter than an image.
        "vision_config": _PATCHES
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_TOKEN,
    },
    "qwen2_5_vl": _QWEN
    | {
        "text_config": FAMILIES["qwen2"]
        | _TEXT
        | {"model_type": "qwen2_5_vl_text", "rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER
        | {"out_hidden_size": 64, "window_size": 8, "fullatt_block_indexes": [1]},
    },
    **{
        name: _QWEN
        | {
            "text_config": FAMILIES[f"{name}_text"] | _TEXT,
            "vision_config": _QWEN_TOWER | {"out_hidden_size": 48, "num_position_embeddings": 16},
        }
        for name in ("qwen3_5", "qwen3_5_moe")
    },
}
VISION = {name: {"model_type": name} | config for name, config in VISION.items()}
THREE = ("gemma3", "qwen2_5_vl", "qwen3_5")
TOWER = {name: "model.vision_tower" if name == "gemma3" else "model.visual" for name in VISION}


def template_of(family, tags=False):
    image = "<open>" if family == "gemma3" else "<open><picture><close>"
    parts = "{% for p in m.content %}{{ '" + image + "' if p.type == 'image' else p.text }}{% endfor %}"
    body = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}<end>"
    if tags:
        body = (
            "{% if m.role == 'assistant' %}{% generation %}" + body + "{% endgeneration %}{% else %}" + body
        )
        body += "{% endif %}"
    asking = "{% if add_generation_prompt %}<bot>assistant{{ '\n' }}{% endif %}"
    return "{% for m in messages %}<bot>{{ m.role }}{{ '\n' }}" + body + "{% endfor %}" + asking


def saved_processor(folder, family):
    """Saves the family's config and processor. Two line breaks are one token, as in real vocabularies."""
    vocabulary = {
        byte: token for token, byte in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"])
    }
    core = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(_MARKS)
    named = {
        "boi_token": "<open>",
        "eoi_token": "<close>",
        "image_token": "<picture>",
        "video_token": "<video>",
    }
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="<s>", extra_special_tokens=named
    )
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
        processor = transformers.Gemma3Processor(images, tokenizer, template_of(family), image_seq_length=4)
    else:
        images = transformers.Qwen2VLImageProcessorPil(
            patch_size=2, size={"shortest_edge": 16, "longest_edge": 256}
        )
        whole = transformers.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLProcessor
        without_video = {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])}
        processor = type(whole.__name__, (whole,), without_video)(
            images, tokenizer, chat_template=template_of(family)
        )
    processor.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(VISION[family]))
    return processor


def picture(path=None, width=12, height=8):
    pixels = np.random.default_rng((width, height)).integers(256, size=(height, width, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    if path:
        image.save(path)
    return image


def asking(*parts, answer="So."):
    """A conversation. A part of the question is a text, or the keys of an image part."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} | part
        for part in parts
    ]
    return [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
