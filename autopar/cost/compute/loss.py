"""The cross-entropy loss, whose logits are often the largest tensor of a step."""

from dataclasses import dataclass

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.terms import Pricer
from autopar.graph.records import LOGITS
from autopar.plan.residency import FP32, LOSS_CHUNK_LOGITS
from autopar.plan.sharding import work_ways

_LIGER_LOSS_PASSES = 3  # Its kernel reads the logits twice, and writes their gradient over them.


@dataclass(frozen=True)
class Loss:
    """Of one micro-batch, as columns [candidates, 1]."""

    forward_s: np.ndarray
    backward_s: np.ndarray
    kept_bytes: np.ndarray
    scratch_bytes: np.ndarray


def loss_of(pricer: Pricer, plans: Candidates) -> Loss:
    chunks, share = pricer.workload.graph.loss_chunks, pricer.hardware.footprint.logits
    if chunks and pricer.profile.sizes_loss_chunks:
        loss = _liger_chunked(pricer, plans)
    else:
        loss = _chunked(pricer, plans, chunks) if chunks else _whole(pricer, plans)
    return Loss(loss.forward_s, loss.backward_s, share * loss.kept_bytes, share * loss.scratch_bytes)


def _whole(pricer: Pricer, plans: Candidates) -> Loss:
    workload, profile, size = pricer.workload, pricer.profile, pricer.workload.graph.element_bytes
    token_ways, width_ways = work_ways(plans, None, LOGITS)
    logits = plans.micro_batch_size * workload.seq_len / token_ways * workload.graph.vocab_size / width_ways
    heads = 1 + workload.topology.predictors.total() * workload.engine.builds_mtp
    is_fused = plans.loss_kernel == "fused"
    passes = np.where(is_fused, profile.fused_loss_passes, profile.loss_passes)
    scratch_bytes = size + profile.loss_scratch_bytes + (width_ways > 1) * profile.split_loss_scratch_bytes
    scratch = logits * scratch_bytes + FP32 * np.minimum(logits, LOSS_CHUNK_LOGITS)
    each_way_s = heads * logits * size * passes / 2 / pricer.hardware.achieved_bytes_per_s
    return Loss(
        forward_s=each_way_s,
        backward_s=each_way_s,
        kept_bytes=heads * logits * (size + ~is_fused * profile.loss_kept_bytes),
        scratch_bytes=np.where(is_fused, logits * profile.fused_loss_scratch_bytes, scratch),
    )


def _chunked(pricer: Pricer, plans: Candidates, chunks: int) -> Loss:
    """Backward holds one chunk's logits and their gradient, and the head's gradient beside the chunk's."""
    graph, size = pricer.workload.graph, pricer.workload.graph.element_bytes
    ways = plans.tp_size if any(parameter.split for parameter in graph.head.parameters) else 1
    logits = plans.micro_batch_size * pricer.workload.seq_len / plans.cp_size * graph.vocab_size / ways
    each_way_s = logits * size * pricer.profile.loss_passes / 2 / pricer.hardware.achieved_bytes_per_s
    # Soft-capping and scaling save further copies of the logits.
    copies_bytes = (
        sum(saved.bytes[2] for saved in graph.head.saved if saved.sharding == LOGITS) / graph.vocab_size
    )
    one, upcast_bytes = logits / chunks, pricer.profile.loss_kept_bytes + pricer.profile.loss_scratch_bytes
    upcast_bytes = upcast_bytes + (ways > 1) * pricer.profile.split_loss_scratch_bytes
    trains = any(parameter.trainable for parameter in graph.head.parameters if parameter.role == "head")
    weight = trains * graph.hidden_size * graph.vocab_size / ways * size
    scratch = np.maximum(
        one * (2 * size + copies_bytes + upcast_bytes) + FP32 * np.minimum(one, LOSS_CHUNK_LOGITS),
        one * size + weight,
    )
    if pricer.profile.recomputes_loss_chunks and chunks > 1:
        # One backward runs through all chunks. Autograd makes a new tensor of two gradients' sum, and keeps
        # each chunk's input gradient until the last.
        inputs = plans.micro_batch_size * pricer.workload.seq_len / plans.cp_size * graph.hidden_size * size
        scratch = np.maximum(scratch, 2 * weight) + inputs
    backward_s = (1 + pricer.profile.recomputes_loss_chunks) * each_way_s
    return Loss(each_way_s, backward_s, 0 * scratch, scratch + weight * (chunks > 1))


def _liger_chunked(pricer: Pricer, plans: Candidates) -> Loss:
    """Liger's fused linear cross-entropy takes a power of two of the rows at a time, and works in place.

    It computes the gradients in forward, and keeps them for backward.
    """
    graph, size = pricer.workload.graph, pricer.workload.graph.element_bytes
    tokens = plans.micro_batch_size * pricer.workload.seq_len / plans.cp_size
    wanted_rows = np.ceil(tokens / np.ceil(graph.vocab_size / graph.hidden_size))
    rows = np.minimum(2 ** np.ceil(np.log2(wanted_rows)), tokens)
    trains = any(parameter.trainable for parameter in graph.head.parameters if parameter.role == "head")
    weight = trains * graph.hidden_size * graph.vocab_size
    # Each chunk's part of the head's gradient is upcast, and added to the sum.
    scratch = size * (rows * graph.vocab_size + tokens * graph.hidden_size) + (2 * size + FP32) * weight
    moved = _LIGER_LOSS_PASSES * size * tokens * graph.vocab_size
    each_way_s = moved / 2 / pricer.hardware.achieved_bytes_per_s
    return Loss(each_way_s, each_way_s, 0 * scratch, scratch)
