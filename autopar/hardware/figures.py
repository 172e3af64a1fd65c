"""A cluster as the figures that the cost model reads."""

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Efficiency:
    """How near kernels come to the nominal figures. The first nine are shares of a nominal rate."""

    matmul: float
    fp8_matmul: float
    attention: float  # PyTorch's fused kernel
    tuned_attention: float  # one written for the device, as Transformer Engine has
    cudnn_attention: float  # cuDNN's kernel, as engine torch calls it
    memory: float
    intra_node: float
    inter_node: float
    host_link: float
    cudnn_gain: float  # its least rate over FlashAttention-2's; 0 where it is not the kernel that is priced
    flex_share: float  # FlexAttention's rate over FlashAttention-2's; 0 where engine torch does not use it
    gather_share: float  # an all-gather's or a reduce-scatter's rate on a link, over an all-reduce's
    matmul_ramp: float  # inner dimension at which filling and draining a tile takes half the time
    softmax_width: float  # head width at which a score's matmuls take as long as its softmax
    kernel_s: float  # the least that one kernel takes on the device
    launch_s: float  # host time to issue one kernel
    intra_node_latency_s: float  # one hop of a ring
    inter_node_latency_s: float
    collective_s: float  # starting one collective
    fabric_decay: float  # bandwidth between nodes falls as (nodes spanned / 2) ** -fabric_decay
    contended_hop_s: float  # added to each hop of a tp ring while a pipeline's transfers wait beside it
    send_s: float  # starting one transfer between pipeline stages
    layer_s: float  # host time for each pass through a layer, during which the device waits
    hooks_s: float  # host time of FSDP2's hooks for each such pass; on a GPU they run ahead of the device
    dispatch_s: float  # host time to route and dispatch, in each pass through a MoE block
    count_stall: float  # the share of host time that work cannot hide, where the host reads token counts
    exposure: float  # scales the share of overlapped traffic that still slows the work beside it
    dp_exposure: float  # the same for dp traffic alone, which some trainers do not overlap at all
    straggling: float  # the share of its work that a device waits for slower nodes, for each doubling of them
    step_s: float  # once a step, for data, logging and the slowest host


@dataclass(frozen=True)
class Footprint:
    """Corrections to the memory that the count of tensors predicts. Only a calibration changes them."""

    activations: float = 1.0
    logits: float = 1.0
    states: float = 1.0
    fixed_gib: float = 0.0
    held_gathers: float = 0.0  # the share of inputs that stay gathered although backward gathers them again


@dataclass(frozen=True)
class Hardware:
    device: str
    architecture: str  # as in devices.yaml, such as ampere, hopper, cdna3 or cpu
    nodes: int
    devices_per_node: int
    flops_per_s: float
    fp8_flops_per_s: float | None
    fp32_flops_per_s: float
    memory_bytes: float
    reserved_bytes: float
    memory_margin: float
    memory_bytes_per_s: float
    intra_node_bytes_per_s: float
    inter_node_bytes_per_s: float
    host_memory_bytes: float  # of a node
    sure_host_bytes: float  # less than that where the host is unknown, and may well be a desktop
    host_link_bytes_per_s: float
    processors: int
    efficiency: Efficiency
    nvlink_domain: int | None = None  # devices that can share the fast links; None for one node's
    mesh_links: int | None = None  # where a node has no switch, the links that share a device's rate
    oversubscription: float = 1.0  # what a switch's nodes can send, over what can leave it
    nodes_per_switch: int = 1
    footprint: Footprint = Footprint()
    basis: str = "nominal"  # or profiled, or calibrated
    calibrated_engine: str | None = None
    # The relative standard deviations of a new run, where a calibration has found them.
    time_spread: float | None = None
    memory_spread: float | None = None

    def describe(self) -> str:
        return f"{self.nodes:,} x {self.devices_per_node} {self.device}"

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def has_bf16(self) -> bool:
        return self.architecture != "turing"

    @property
    def has_flash_attention(self) -> bool:
        return self.architecture in ("ampere", "ada", "hopper", "blackwell", "rtx_blackwell")

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def nodes_per_domain(self) -> int:
        """The job's nodes in each NVLink domain.

        A job takes equally many from each, as under Slurm's `--segment`. So 64 nodes of four devices use 16
        of the 18 nodes of a 72-device domain.
        """
        most = min((self.nvlink_domain or 0) // self.devices_per_node, self.nodes)
        return next((count for count in range(most, 1, -1) if self.nodes % count == 0), 1)

    @property
    def devices_per_domain(self) -> int:
        return self.nodes_per_domain * self.devices_per_node

    @property
    def achieved_bytes_per_s(self) -> float:
        return self.memory_bytes_per_s * self.efficiency.memory

    @property
    def achieved_host_bytes_per_s(self) -> float:
        return self.host_link_bytes_per_s * self.efficiency.host_link

    @property
    def usable_bytes(self) -> float:
        """The most that the allocator may reserve in a plan that fits."""
        return self.memory_bytes * (1 - self.memory_margin) - self.reserved_bytes
