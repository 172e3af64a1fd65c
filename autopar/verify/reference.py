"""The loss and gradients of one plain process, which uses none of autopar's kernels or wrappers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autopar.compat import hugging_face
from autopar.compat.hugging_face import is_transformers
from autopar.config.job import Job
from autopar.models import anatomy
from autopar.models.build import build_model
from autopar.parallel.balance import BIAS_NAME
from autopar.parallel.batch import IGNORED
from autopar.verify.images import images_of_row


def probe_model(job: Job) -> nn.Module:
    """Builds the model with noise on every weight, as zero biases and unit norms hide a misplaced shard."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(job.training.seed)
        model = build_model(job)
        for parameter in model.parameters():
            spread = 0.1 if parameter.ndim < 2 else 0.3 / max(parameter.shape[-2:]) ** 0.5
            parameter.add_(torch.randn_like(parameter), alpha=spread)
        for name, buffer in model.named_buffers():
            if name.endswith(BIAS_NAME):
                buffer += torch.randn_like(buffer) * 0.02
    without_dropout(model)
    return model


def without_dropout(model: nn.Module) -> None:
    """A user's own model has no config to turn its noise off in, so it is told that it is not training."""
    is_own = not any(map(is_transformers, model.modules()))
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif is_own and "BatchNorm" not in type(module).__name__:
            module.training = False


def probe_batch(job: Job, vocab_size: int, *, is_packed: bool) -> dict[str, Tensor]:
    """Makes a batch whose rows have unequal numbers of labels. One has none, and one is padded."""
    generator = torch.Generator().manual_seed(job.training.seed + is_packed)
    rows, seq_len = job.training.global_batch_size, job.training.seq_len
    input_ids = torch.randint(vocab_size, (rows, seq_len), generator=generator)
    masked_share = torch.linspace(0, 0.9, rows)[:, None]
    labels = input_ids.masked_fill(torch.rand(rows, seq_len, generator=generator) < masked_share, IGNORED)
    labels[1:2] = IGNORED if rows > 2 else labels[1:2]
    is_real = torch.ones_like(input_ids)
    is_real[-1, seq_len - seq_len // 5 :] = 0
    batch = {"input_ids": input_ids, "labels": labels, "attention_mask": is_real}
    if is_packed:
        places = torch.arange(seq_len).expand(rows, -1)
        starts = torch.where(torch.rand(rows, seq_len, generator=generator) < 2 / seq_len, places, 0)
        starts[0, seq_len // 3] = seq_len // 3
        batch["position_ids"] = places - starts.cummax(1).values
    return batch


def use_plain_kernels(model: nn.Module) -> None:
    if is_transformers(model):
        for module in model.modules():
            if (own := hugging_face.config_of(module)) is not None:
                hugging_face.set_attention_implementation(own, "eager")
                hugging_face.set_experts_implementation(own, "eager")


def beside_weights(model: nn.Module, value: Any) -> Any:
    """Moves an input to the model's device, and in a 16-bit model gives floats its dtype."""
    if not isinstance(value, Tensor):
        return value
    weight = next(model.parameters())
    is_cast = value.is_floating_point() and weight.element_size() == 2
    return value.to(weight.device, weight.dtype if is_cast else value.dtype)


def plain_backward(model: Any, batch: Mapping[str, Tensor], head: str = "", loss_scale: float = 1.0) -> float:
    """Runs forward and backward on each document alone, so that none can see another or any padding.

    `head` is the graph's `stops_after`.
    """
    use_plain_kernels(model)
    config: Any = model.config.get_text_config() if is_transformers(model) else None
    coefficient = getattr(config, "router_aux_loss_coef", 0) * getattr(config, "output_router_logits", False)
    rows = [_documents(batch, row) for row in range(len(batch["input_ids"]))]
    tokens = max(sum(int((labels[1:] != IGNORED).sum()) for row in rows for _, labels in row), 1)
    total, placed = 0.0, partial(beside_weights, model)
    for number, row in enumerate(rows):
        images = {key: placed(value) for key, value in images_of_row(model, batch, number).items()}
        outputs = [_forward(model, placed(input_ids[None]), images, head) for input_ids, _ in row]
        loss: Any = sum(
            functional.cross_entropy(logits[0, :-1].float(), placed(labels[1:]), reduction="sum") / tokens
            for (logits, _), (_, labels) in zip(outputs, row, strict=True)
        )
        if coefficient:
            layers = [
                torch.cat(documents) for documents in zip(*(routed for _, routed in outputs), strict=True)
            ]
            balance: Any = sum(_imbalance(logits, config.num_experts_per_tok) for logits in layers)
            loss = loss + coefficient * balance / (len(layers) * len(rows))
        if loss.requires_grad:  # It does not for a row of text, where only the tower is trained.
            (loss * loss_scale).backward()
        total += loss.item()
    return total


def _documents(batch: Mapping[str, Tensor], row: int) -> list[tuple[Tensor, Tensor]]:
    input_ids = batch["input_ids"][row]
    length = int(batch["attention_mask"][row].sum()) if "attention_mask" in batch else len(input_ids)
    labels = batch.get("labels", batch["input_ids"])[row, :length]
    starts = (
        (batch["position_ids"][row, :length] == 0).nonzero()[1:, 0].tolist()
        if "position_ids" in batch
        else []
    )
    return list(zip(input_ids[:length].tensor_split(starts), labels.tensor_split(starts), strict=True))


def _forward(model: Any, input_ids: Tensor, images: dict[str, Tensor], head: str) -> tuple[Tensor, Any]:
    if not is_transformers(model):
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        return anatomy.logits_of(model, input_ids, positions, head=head), ()
    output = model(input_ids=input_ids, use_cache=False, **images)
    return output.logits, getattr(output, "router_logits", ())


def _imbalance(router_logits: Tensor, top_k: int) -> Tensor:
    """The Switch Transformer's loss for one sequence and layer."""
    shares, experts = router_logits.float().softmax(-1), router_logits.shape[-1]
    loads = torch.bincount(shares.topk(top_k).indices.flatten(), minlength=experts) / len(shares)
    return experts * (loads * shares.mean(0)).sum()
