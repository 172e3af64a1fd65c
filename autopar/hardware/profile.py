"""A profile: the rates and waits that `autopar profile` measured on a cluster's own machines."""

from dataclasses import replace
from pathlib import Path

from pydantic import Field

from autopar.config.files import read_stored_yaml
from autopar.config.validation import validate
from autopar.errors import InputError
from autopar.hardware.figures import Hardware
from autopar.options.values import Count, NonNegative, Rate, Section, Text

PROFILE_FORMAT_VERSION = 1


class Rates(Section):
    """The rates that large kernels and transfers reach. One that is absent keeps the catalog's value."""

    matmul_tflops: Rate | None = None
    fp32_matmul_tflops: Rate | None = None
    fp8_matmul_tflops: Rate | None = None
    attention_share: Rate | None = None  # Attention's rate, as a share of the matmuls'.
    memory_gb_per_s: Rate | None = None
    intra_node_gb_per_s: Rate | None = None
    inter_node_gb_per_s: Rate | None = None


class Overheads(Section):
    """The measured latencies and other fields of `Efficiency`, which describes each."""

    gather_share: Rate | None = None
    matmul_ramp: NonNegative | None = None
    softmax_width: NonNegative | None = None
    kernel_s: NonNegative | None = None
    launch_s: NonNegative | None = None
    intra_node_latency_s: NonNegative | None = None
    inter_node_latency_s: NonNegative | None = None
    collective_s: NonNegative | None = None
    fabric_decay: NonNegative | None = None
    send_s: NonNegative | None = None
    hooks_s: NonNegative | None = None
    step_s: NonNegative | None = None


class Profile(Section):
    version: Count
    device: Text
    nodes: Count = 1
    devices_per_node: Count = 1
    software: Text | None = None
    rates: Rates = Field(default_factory=Rates)
    overheads: Overheads = Field(default_factory=Overheads)
    fit_errors: dict[str, NonNegative] = Field(default_factory=dict)  # medians, by kind of timing

    def to_dict(self) -> dict[str, object]:
        return self.model_dump(exclude_none=True)

    @classmethod
    def load(cls, path: str | Path) -> "Profile":
        tree = read_stored_yaml(path, "profile", PROFILE_FORMAT_VERSION)
        if isinstance(tree, dict) and "factors" in tree:
            raise InputError(f"cluster.profile names {path}, a calibration; name it as cluster.calibration")
        return validate(cls, tree, f"the profile {path}")


def rates_of(hardware: Hardware) -> Rates:
    efficiency, fp8 = hardware.efficiency, hardware.fp8_flops_per_s
    return Rates(
        matmul_tflops=hardware.flops_per_s * efficiency.matmul / 1e12,
        fp32_matmul_tflops=hardware.fp32_flops_per_s * efficiency.matmul / 1e12,
        fp8_matmul_tflops=fp8 and fp8 * efficiency.fp8_matmul / 1e12,
        attention_share=efficiency.attention / efficiency.matmul,
        memory_gb_per_s=hardware.achieved_bytes_per_s / 1e9,
        intra_node_gb_per_s=hardware.intra_node_bytes_per_s * efficiency.intra_node / 1e9,
        inter_node_gb_per_s=hardware.inter_node_bytes_per_s * efficiency.inter_node / 1e9,
    )


def profiled(hardware: Hardware, figures: dict[str, float]) -> Hardware:
    """Apply measured `figures`, which are fields of `Rates` and `Overheads`.

    A GPU keeps its nominal peak FLOPs, because MFU is measured against that.
    """
    rates, before = rates_of(hardware).model_dump() | figures, hardware.efficiency
    matmul = before.matmul if hardware.is_cpu else 1e12 * rates["matmul_tflops"] / hardware.flops_per_s
    fp8 = hardware.fp8_flops_per_s
    efficiency = replace(
        before,
        matmul=matmul,
        fp8_matmul=1e12 * rates["fp8_matmul_tflops"] / fp8 if fp8 else before.fp8_matmul,
        attention=matmul * rates["attention_share"],
        # A profile times the kernel that SDPA chooses, which is cuDNN's where that is the faster.
        cudnn_attention=matmul * figures.get("attention_share", before.cudnn_attention / before.matmul),
        **{name: value for name, value in figures.items() if name in Overheads.model_fields},
    )
    return replace(
        hardware,
        flops_per_s=1e12 * rates["matmul_tflops"] / matmul,
        fp32_flops_per_s=1e12 * rates["fp32_matmul_tflops"] / matmul,
        memory_bytes_per_s=1e9 * rates["memory_gb_per_s"] / before.memory,
        intra_node_bytes_per_s=1e9 * rates["intra_node_gb_per_s"] / before.intra_node,
        inter_node_bytes_per_s=1e9 * rates["inter_node_gb_per_s"] / before.inter_node,
        efficiency=efficiency,
        basis="profiled",
    )


def with_profile(hardware: Hardware, path: str) -> Hardware:
    profile = Profile.load(path)
    if profile.device != hardware.device:
        raise InputError(
            f"the profile {path} is of {profile.device}, but cluster.device is {hardware.device}; "
            "run `autopar profile` on this device, or leave cluster.profile out"
        )
    figures = profile.rates.model_dump(exclude_none=True) | profile.overheads.model_dump(exclude_none=True)
    return profiled(hardware, figures)
