"""The frozen records that a trace produces. They load without torch."""

from collections import Counter
from dataclasses import dataclass, field
from math import prod

from autopar.models.blocks import Block, PositionRead, Split, sharded_dim

# A figure for a micro-batch of b sequences of s tokens: c0 + c1 s + c2 b s + c3 b s^2.
Curve = tuple[float, float, float, float]
ZERO: Curve = (0.0, 0.0, 0.0, 0.0)
ONE: Curve = (1.0, 0.0, 0.0, 0.0)

# The activation shardings. Each says which axes split a tensor or an op (see plan/sharding.py).
STREAM = "stream"  # The residual stream: split by cp, and by tp under sequence parallelism.
INPUT = "input"  # A block's input, which an engine saves either before or after its all-gather.
WHOLE = "whole"  # Inside a block, replicated over tp.
KEY_VALUE = "key_value"  # Split by tp, but into no more shards than there are KV heads.
SPLIT = "split"  # Split by tp.
LOGITS = "logits"  # Split by tp under loss parallelism.


@dataclass(frozen=True)
class Parameter:
    """One parameter of a layer type, and how tp splits it."""

    name: str  # Relative to its layer, or to the model for the embedding and the head.
    shape: tuple[int, ...]
    role: str
    trainable: bool = True
    block: str | None = None
    split: Split | None = None
    tied_to: str | None = None  # The earlier parameter whose tensor this one reuses.
    storage: str = ""  # An override's tp placement, if it differs from `split`: replicate or shard(N).

    @property
    def stored_dim(self) -> int | None:
        """The dim along which an override shards the stored tensor, which is all-gathered for each use."""
        return sharded_dim(self.storage)

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Matmul:
    """A weight matrix [inner, outer] that an op multiplies its rows by."""

    weight: str
    inner: int
    outer: int
    splits_inner: bool = False
    backward_matmuls: int = 2  # for the input's gradient and the weight's
    is_fp32: bool = False
    number_format: str = ""  # fp8, or fake for fake quantization.
    block_size: int | None = None  # How many elements share a scale.
    is_looped: bool = False  # It launches one kernel for each expert.


@dataclass(frozen=True)
class CoreShape:
    """The shape of an attention or scan op, whose cost has its own formula."""

    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    dropout: bool = False
    alters_scores: bool = False  # soft-capping or sinks
    has_sinks: bool = False
    caps_scores: bool = False


@dataclass(frozen=True)
class Op:
    """One kernel, or a chain of elementwise kernels that could be fused, with its cost as curves."""

    name: str
    kind: str  # matmul, experts, attention, delta_rule, mamba2 or elementwise
    block: str | None
    sharding: str
    fusion: str = ""  # norm, activation, rotary, dropout, routing, residual, bias, softmax or loss
    routed: bool = False  # works on the rows sent to experts
    flops: Curve = ZERO
    backward_flops: Curve = ZERO
    bytes: Curve = ZERO
    backward_bytes: Curve = ZERO
    fused_bytes: Curve = ZERO  # moved in forward if the op is one kernel
    output_bytes: Curve = ZERO
    kernels: Curve = ZERO
    backward_kernels: Curve = ZERO
    matmul: Matmul | None = None
    core: CoreShape | None = None


@dataclass(frozen=True)
class Saved:
    """Tensors that an op keeps for backward."""

    name: str
    block: str | None
    sharding: str
    fusion: str = ""
    routed: bool = False
    bytes: Curve = ZERO
    fused_bytes: Curve = ZERO


@dataclass(frozen=True)
class LayerType:
    """The parameters, ops and saved tensors of the embedding, the head, or a set of identical layers."""

    name: str
    section: str  # embedding, head, decoder, encoder, tower or mtp
    parameters: tuple[Parameter, ...]
    blocks: tuple[Block, ...] = ()
    ops: tuple[Op, ...] = ()
    saved: tuple[Saved, ...] = ()
    tuple_length: int = 0  # The length of the tuple that a layer returns, or 0 for a bare tensor.
    position_reads: tuple[PositionRead, ...] = ()  # The embedding has all those outside the layers.
    # Where the data flow was read too, the heads, KV heads and top k of the blocks that names alone give.
    # A study is named after these, so that a better reading of the flow keeps its name.
    named_block_counts: tuple[tuple[int, int, int], ...] | None = None

    @property
    def size(self) -> int:
        return sum(parameter.size for parameter in self.parameters if parameter.tied_to is None)


@dataclass(frozen=True)
class Layer:
    path: str
    kind: str  # The name of its layer type.


@dataclass(frozen=True)
class SideInput:
    """Tensors other than the hidden state that one part makes and a later part reads, such as shared KV."""

    source: str  # A layer's path, or "embedding".
    target: str  # A layer's path, or "head".
    bytes_per_token: int  # It leaves out tensors that do not have one row for each token.


@dataclass(frozen=True)
class ModelGraph:
    model_type: str
    architecture: str
    hidden_size: int
    vocab_size: int
    element_bytes: int
    embedding: LayerType
    head: LayerType
    layer_types: tuple[LayerType, ...]
    layers: tuple[Layer, ...]  # the stack that a pipeline splits, in the order that it runs
    towers: tuple[Layer, ...] = ()  # layers that text never reaches
    mtp_layers: int = 0
    attention: str = "autopar"  # Or Transformers' own implementation, if the family needs it.
    max_positions: int | None = None  # The size of the learned position table, if there is one.
    # What the structure rules out (tp, cp, ep, pp, sequence_parallel, loss_parallel, train), and why.
    unsupported: dict[str, str] = field(default_factory=dict)
    # The same on an engine that routes tokens where Transformers runs every expert. None if it runs none so.
    unsupported_if_routed: dict[str, str] | None = None
    side_inputs: tuple[SideInput, ...] = ()
    needs_sequence_parallel: str | None = None  # The reason, if tp works only with it.
    loss_chunks: int = 0  # It is 0 if the loss is not chunked.
    # Without token ids, `vocab_size` is the number of the output's elements for each token.
    takes_token_ids: bool = True
    stops_after: str = ""  # The head, if the forward must be given targets and left before its own loss.
    # The first layer's further tensor arguments that a pipeline sends with the hidden state, such as a
    # diffusion model's conditioning: their places among those arguments, and their size in tokens of a row.
    carried: tuple[int, ...] = ()
    carried_tokens: int = 0
    carried_bytes_per_token: int = 0
    takes_images: bool = False  # Whether the job's rows reach the tower, in a family that trains on images.

    def layer_type(self, name: str) -> LayerType:
        return next(layer_type for layer_type in self.layer_types if layer_type.name == name)

    @property
    def sees_later_tokens(self) -> bool:
        """Whether it is a bidirectional or an encoder-decoder model of tokens."""
        return self.takes_token_ids and (
            "train" in self.unsupported or self.architecture.endswith("ForMaskedLM")
        )

    @property
    def layers_in_use(self) -> tuple[Layer, ...]:
        """The stack, and before it the tower's layers if the job has images."""
        return self.towers * self.takes_images + self.layers

    @property
    def layer_counts(self) -> Counter[str]:
        """How many layers of each type Transformers builds, which leaves out multi-token prediction."""
        return Counter(layer.kind for layer in self.towers + self.layers)

    @property
    def parameter_count(self) -> int:
        in_layers = sum(self.layer_type(name).size * count for name, count in self.layer_counts.items())
        return self.embedding.size + in_layers + self.head.size

    @property
    def blocks(self) -> list[Block]:
        return [
            block
            for layer_type in self.layer_types
            if layer_type.section != "tower"
            for block in layer_type.blocks
        ]


def evaluate(curve: Curve, batch: float, seq_len: float) -> float:
    return curve[0] + curve[1] * seq_len + batch * seq_len * (curve[2] + curve[3] * seq_len)
