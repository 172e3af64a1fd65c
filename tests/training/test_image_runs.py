"""Training on rows with images, against a plain loop over Transformers' own model."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from autopar.data import Batches
from autopar.training.loop import train
from tests.helpers.rows import chat, written
from tests.helpers.runs import column, metrics, run_job
from tests.helpers.vision import asking, picture, saved_processor


@pytest.mark.parametrize(("family", "plan"), [("qwen3_5", {"pp_size": 2}), ("gemma3", {"dp_size": 2})])
def test_a_resumed_run_takes_the_steps_of_a_plain_loop(tmp_path, family, plan):
    base, out, text = tmp_path / "base", tmp_path / "out", {"messages": chat("Why?", "So.")}
    saved_processor(base, family), picture(tmp_path / "a.png"), torch.manual_seed(0)
    plain = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(base))
    if family == "gemma3":  # It starts at zero, which would leave the tower without a gradient.
        torch.nn.init.normal_(plain.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    plain.save_pretrained(base)
    # The tower gets no gradient in the second step, so Adam counts one update less for it.
    pictured = {"messages": asking({"path": "a.png"}, "What?")}
    rows = written(tmp_path / "chat.jsonl", [text, pictured, text, text, pictured, pictured])
    values = {"data__path": rows, "data__shuffle": False, "global_batch_size": 2, "seq_len": 48}
    values |= {"max_grad_norm": 1e9, "optimizer__weight_decay": 0.1, "optimizer__eps": 1e-4}
    frozen = ["model.visual.pos_embed"] * (family == "qwen3_5")  # As a text model, it has no such module.
    for path in frozen:
        plain.get_submodule(path).requires_grad_(False)
    for steps in (2, 3):
        train(made := run_job(out, base, plan, steps=steps, freeze=frozen, **values))

    settings, losses = made.optimizer, []
    optimizer = torch.optim.AdamW(plain.parameters(), settings.lr, settings.betas, settings.eps, 0.1)
    for step in range(3):
        loss = plain(**Batches(made, 269).at(step, 0, 1), use_cache=False).loss
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        losses.append(loss.item())
    assert column(metrics(out)) == pytest.approx(losses, rel=1e-4)
    trained = AutoModelForImageTextToText.from_pretrained(out / "final")
    torch.testing.assert_close(trained.state_dict(), plain.state_dict(), atol=2e-4, rtol=0)
    for name in ("processor_config.json", "chat_template.jinja"):
        assert (out / "final" / name).read_text() == (base / name).read_text()
