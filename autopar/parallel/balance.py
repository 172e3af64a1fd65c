"""Load balancing for routed experts, by an auxiliary loss or by a router bias.

The loss is taken for each sequence and the bias for the whole batch, so that neither depends on the plan.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopar.compat.pytorch import is_in_backward
from autopar.errors import InputError
from autopar.models import anatomy
from autopar.models.blocks import Block
from autopar.models.lora import is_adapter
from autopar.models.rules import rules
from autopar.parallel.state import RuntimeState, wrap_forward

BIAS_NAME = "e_score_correction_bias"


class _WithLoss(torch.autograd.Function):
    """Attaches an auxiliary loss to a tensor, so that the tensor's backward starts the loss's too.

    That works on any pipeline stage, as Megatron's `MoEAuxLossAutoScaler` does.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.new_full((), ctx.scale, dtype=torch.float32), None


def balance_coefficient(model: nn.Module) -> float:
    """Returns the config's auxiliary loss coefficient, or 0. Call it before `use_kernels` clears it."""
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "output_router_logits", False) and hasattr(config, "router_aux_loss_coef"):
            return config.router_aux_loss_coef
    return 0.0


def _is_frozen(router: nn.Module) -> bool:
    """Whether the router is frozen. Its bias must then stay too, as a LoRA adapter is saved without it."""
    trains = [weight.requires_grad for name, weight in router.named_parameters() if not is_adapter(name)]
    return bool(trains) and not any(trains)


def _record(seen: list[Any], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    seen.append(output)
    return output


class Balancer:
    """Adds the auxiliary loss of this rank's MoE blocks, and counts their experts' tokens for the bias."""

    def __init__(self, runtime: RuntimeState) -> None:
        self.runtime = runtime
        blueprint = runtime.blueprint
        routers = sum(
            block.kind == "moe" for layer in blueprint.layers for block in blueprint.blocks[layer.kind]
        )
        self.routers = max(routers, 1)
        self.loss = torch.zeros((), device=runtime.mesh.device)  # This rank's share of the auxiliary loss.
        self._biased: list[tuple[nn.Module, Tensor]] = []  # Each router, with its experts' token counts.

    def watch(self, module: nn.Module, block: Block, coefficient: float) -> None:
        """Hooks one MoE block. Call it before the tp wrapper, so that the hooks run inside the tp region."""
        owner = next((part for part in module.modules() if hasattr(part, BIAS_NAME)), None)
        if owner is not None and block.experts_path and not _is_frozen(owner):
            load = torch.zeros(block.experts, device=self.runtime.mesh.device)
            self._biased.append((owner, load))
            wrap_forward(module.get_submodule(block.experts_path), partial(self._count, load))
        if coefficient:
            router = next(
                (child for name, child in module.named_children() if name in rules()["moe"]["router"]), None
            )
            if router is None or not block.top_k:
                raise InputError(
                    f"output_router_logits is on, but {block.path} has no router that autopar knows; "
                    "set model.config_overrides.output_router_logits to false"
                )
            seen: list[Any] = []  # A hook that is added for each call would have the block compiled anew.
            wrap_forward(router, partial(_record, seen))
            wrap_forward(module, partial(self._add_loss, seen, block, coefficient))

    def _real_tokens(self) -> Tensor:
        is_real, tp = self.runtime.batch.is_real, self.runtime.mesh.tp
        return is_real.chunk(tp.size, 1)[tp.rank] if self.runtime.mesh.ep.size > 1 else is_real

    def _count(
        self, load: Tensor, forward: Callable[..., Tensor], hidden: Tensor, chosen: Tensor, *rest: Any
    ) -> Tensor:
        if torch.is_grad_enabled() and not is_in_backward():
            load.scatter_add_(
                0, chosen.flatten(), self._real_tokens().flatten().repeat_interleave(chosen.shape[1]).float()
            )
        return forward(hidden, chosen, *rest)

    def _add_loss(
        self,
        seen: list[Any],
        block: Block,
        coefficient: float,
        forward: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        try:
            output = forward(*args, **kwargs)
            tensors = seen[0] if isinstance(seen[0], tuple) else list(seen)
        finally:  # A recomputation may stop early.
            seen.clear()
        logits = next(
            tensor for tensor in tensors if tensor.is_floating_point() and tensor.shape[-1] == block.experts
        )
        loss, mesh = self._balance_loss(logits, block, coefficient), self.runtime.mesh
        # Without ep, every tp rank routes the same tokens, and so computes the same loss.
        copies = 1 if mesh.ep.size > 1 else mesh.tp.size
        if not is_in_backward():
            self.loss += loss.detach() / copies
        scale = self.runtime.loss_scale / (copies if block.splits else 1)
        return anatomy.with_first_tensor(output, _WithLoss.apply(anatomy.first_tensor(output), loss, scale))

    def _balance_loss(self, logits: Tensor, block: Block, coefficient: float) -> Tensor:
        """Returns this rank's tokens' share of the Switch Transformer's loss, taken for each sequence."""
        mesh, is_real = self.runtime.mesh, self._real_tokens()
        shares = logits.float().softmax(-1).view(*is_real.shape, -1)
        picks = torch.zeros_like(shares).scatter_(-1, shares.topk(block.top_k).indices, 1.0)
        counts = mesh.cp.all_reduce_no_grad((picks * is_real[..., None]).sum(1))
        counts = mesh.tp.all_reduce_no_grad(counts) if mesh.ep.size > 1 else counts
        weights = counts / self.runtime.batch.real_tokens.clamp(min=1)[:, None] ** 2
        return (weights * (shares * is_real[..., None]).sum(1)).sum() * (
            coefficient * block.experts / (self.routers * self.runtime.batch.total_rows)
        )

    @torch.no_grad()
    def update_biases(self, rate: float) -> None:
        """Moves each bias by `rate`, up for an expert with less than the mean load, as DeepSeek-V3 does."""
        if not self._biased:
            return
        mesh = self.runtime.mesh
        loads = mesh.dp.all_reduce_no_grad(
            mesh.cp.all_reduce_no_grad(torch.cat([load for _, load in self._biased]))
        )
        loads = mesh.tp.all_reduce_no_grad(loads) if mesh.ep.size > 1 else loads
        for (owner, own), load in zip(
            self._biased, loads.split([len(own) for _, own in self._biased]), strict=True
        ):
            bias = getattr(owner, BIAS_NAME)
            if not isinstance(bias, nn.Parameter):
                bias += rate * torch.sign(load.double().sum() - len(load) * load.double()).to(bias.dtype)
            own.zero_()
