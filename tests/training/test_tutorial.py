"""docs/fine-tuning.md, run as it is written, with the real weights."""

import json
import re

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers.commands import run_command
from tests.helpers.guides import commands_of, guide, save_files

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = guide("fine-tuning.md")


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@torch.no_grad()
def pretrained_loss(rows):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model, losses = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    for messages in (row["messages"] for row in rows):
        start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        logits = model(ids).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="none"))
    return torch.cat(losses).mean().item()


def test_the_tutorial(tmp_path, monkeypatch, capfd):
    pytest.importorskip("peft")
    try:
        snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    save_files(PAGE, tmp_path)
    monkeypatch.chdir(tmp_path)
    for words in commands_of(PAGE):
        run_command(capfd, *words)
    expected = pretrained_loss(read_rows(tmp_path / "chat.jsonl"))
    for run in ("full", "lora"):
        losses = [row["loss"] for row in read_rows(tmp_path / run / "metrics.jsonl")]
        assert losses[0] == pytest.approx(expected, rel=1e-4) and losses[-1] < losses[0] / 2
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    answers = capfd.readouterr().out.splitlines()
    assert len(answers) == 2 and all("Pim" in answer for answer in answers), answers
