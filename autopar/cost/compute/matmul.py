"""Matmuls: a roofline whose efficiency follows the shape that each rank really multiplies."""

from typing import Any

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.compute.tables import Table, Work, block_of
from autopar.cost.engines import CostProfile
from autopar.cost.parts import LayerGroup
from autopar.graph.records import KEY_VALUE, Op
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.options.policy import Site
from autopar.plan.residency import FP32, is_adapter_input
from autopar.plan.workload import Workload

TILE = 128  # rows and columns of the output that one processor computes at a time
ROUNDING_PASSES = 24  # fake quantisation takes a dozen unfused fp32 ops
DTENSOR_LAUNCHES = 20  # the host time that DTensor adds to a matmul and the ops around it


def matmul_s(
    hardware: Hardware,
    rows: Array,
    inner: Array,
    outer: Array,
    groups: Array,
    rate: Array,
    element_bytes: Array,
    speed_up: Array = 1.0,
) -> Array:
    """`groups` matmuls of [rows, inner] by [inner, outer] in one kernel, at a peak `rate` in FLOP/s.

    Filling and draining a tile is no faster in float8, whose arithmetic is faster by `speed_up`.
    """
    efficiency = hardware.efficiency
    padded = np.maximum(rows, TILE / 2) * np.maximum(outer, TILE / 2) if hardware.processors else rows * outer
    # The last wave of tiles leaves half of the processors idle, on average.
    outputs = groups * padded + hardware.processors / 2 * TILE**2
    arithmetic_s = 2 * outputs * (inner + speed_up * efficiency.matmul_ramp) / rate
    moved = groups * (rows * inner + inner * outer + rows * outer) * element_bytes
    return np.maximum(arithmetic_s, moved / hardware.achieved_bytes_per_s) + efficiency.kernel_s


class Matmuls(Table):
    def __init__(self, workload: Workload, profile: CostProfile) -> None:
        super().__init__(workload, profile, lambda group: [op for op in group.layer_type.ops if op.matmul])
        self.inner = self.row(lambda _, op: op.matmul.inner)
        self.outer = self.row(lambda _, op: op.matmul.outer)
        self.splits_inner = self.row(lambda _, op: op.matmul.splits_inner, bool)
        self.makes_kv = self.row(lambda _, op: op.sharding == KEY_VALUE, bool)
        self.is_fp32 = self.row(lambda _, op: op.matmul.is_fp32, bool)
        self.is_fp8 = self.row(lambda _, op: is_fp8(workload, profile, op), bool)
        self.is_cast = self.is_fp8 | self.row(lambda _, op: bool(op.matmul.number_format), bool)
        self.is_looped = self.row(lambda _, op: op.matmul.is_looped, bool)
        chunks = workload.graph.loss_chunks
        self.chunks = self.row(lambda group, _: chunks * (group.layer_type.section == "head"))
        self.trains = self.row(_trains)
        self.has_input_grad = self.row(lambda _, op: op.matmul.backward_matmuls) - self.trains
        self.experts = self.row(_experts)
        self.is_quantized = self.row(
            lambda group, op: op.matmul.weight in profile.quantization.names(workload, group.layer_type), bool
        )
        upcasts = profile.autocasts and workload.graph.element_bytes < FP32
        self.upcasts_input = self.row(lambda _, op: upcasts and is_adapter_input(op.matmul.weight), bool)
        self.is_rerun = 1 - self.row(_ends_its_layer) * profile.recompute_stops_early
        # Engine torch leaves a layer's last linear in the compiled graph if it casts, so it runs again.
        self.ends_graph = self.is_cast & (not workload.engine.is_external)

    def site(self, index: int, **known: Any) -> Site:
        group, op = self.entries[index]
        matmuls = [id(other) for other in group.layer_type.ops if other.kind == "matmul"]
        return super().site(index, matmul_index=matmuls.index(id(op)) if op.kind == "matmul" else None)

    def price(self, plans: Candidates, hardware: Hardware) -> Work:
        efficiency = hardware.efficiency
        tokens, width = self.ways(plans)
        if self.profile.splits_kv_heads:
            width = np.where(self.makes_kv, plans.tp_size, width)
        groups = np.maximum(self.experts / plans.ep_size, 1)
        rows = self.at("flops", plans, tokens) / (2 * self.inner * self.outer * groups)
        inner = self.inner / np.where(self.splits_inner, width, 1)
        outer = self.outer / np.where(self.splits_inner, 1, width)
        rate = np.where(self.is_fp32, hardware.fp32_flops_per_s, hardware.flops_per_s) * efficiency.matmul
        fp8_rate = 1 if hardware.fp8_flops_per_s is None else hardware.fp8_flops_per_s
        rate = np.where(self.is_fp8, fp8_rate * efficiency.fp8_matmul, rate)
        speed_up = np.where(self.is_fp8, fp8_rate / hardware.flops_per_s, 1)
        size = np.where(self.is_fp32, 4, 2)
        # float8 reads each operand for its scale, reads it again, and writes it twice, once transposed.
        cast_passes = np.where(plans.compile | self.profile.keeps_fp8_inputs, 2.0, 8.0)
        # Transformer Engine's other recipes know a scale beforehand, or find it within a tile.
        cast_passes = cast_passes + self.profile.keeps_fp8_inputs * (plans.fp8_recipe == "tensorwise")
        passes = np.where(self.is_fp8, cast_passes, ROUNDING_PASSES)
        cast_s = self.is_cast * groups * passes * size / hardware.achieved_bytes_per_s
        calls = np.where(self.is_looped, groups, np.maximum(self.chunks, 1))
        some_groups, some_rows = np.where(self.is_looped, 1, groups), rows / np.maximum(self.chunks, 1)

        def matmuls_s(height: Array, depth: Array, breadth: Array) -> Array:
            return calls * matmul_s(hardware, height, depth, breadth, some_groups, rate, size, speed_up)

        casts_weight = ~(self.is_fp8 & self.profile.caches_fp8_weights)
        # What sequence parallelism gathers is cast before it travels, so each rank casts only its shard.
        casts_shard = (
            self.is_fp8 & self.profile.gathers_fp8_inputs & plans.sequence_parallel & ~self.is_routed
        )
        input_rows, gradient_rows = (
            rows / np.where(casts_shard & is_gathered, width, 1)
            for is_gathered in (~self.splits_inner, self.splits_inner)
        )
        forward_s = matmuls_s(some_rows, inner, outer) + cast_s * inner * (input_rows + casts_weight * outer)
        prepare_s, prepare_kernels = self._preparation(plans, hardware, rows * inner, groups * inner * outer)
        forward_s = forward_s + prepare_s
        # A chunked head may be redone in backward, and sums its chunks' weight gradients.
        is_redone = (self.chunks > 0) & self.profile.recomputes_loss_chunks
        input_grad_s = (
            matmuls_s(some_rows, outer, inner) + cast_s * gradient_rows * outer + is_redone * forward_s
        )
        summing_s = 3 * self.chunks * inner * outer * size / hardware.achieved_bytes_per_s
        output_bytes = self.at("output_bytes", plans, tokens) / np.where(self.splits_inner, 1, width)
        on_dtensors = np.array([bool(block and block.on_dtensors) for block in self.blocks], bool)
        launches = np.maximum(
            calls, groups * self.profile.loops_over_experts / self.profile.launches_per_kernel
        )
        kernels = launches * (1 + 2 * self.is_cast) + on_dtensors * DTENSOR_LAUNCHES
        return Work(
            forward_s=forward_s,
            input_grad_s=self.has_input_grad * (input_grad_s + prepare_s),
            weight_grad_s=self.trains * (matmuls_s(inner, some_rows, outer) + summing_s),
            forward_kernels=kernels + prepare_kernels,
            backward_kernels=kernels * (self.has_input_grad + self.trains)
            + self.has_input_grad * prepare_kernels,
            scratch_bytes=(groups * some_rows * (inner + outer) + self.is_quantized * inner * outer) * size,
            rerun_s=forward_s * np.maximum(self.is_rerun, self.ends_graph & plans.compile),
            output_bytes=output_bytes,
        )

    def _preparation(
        self, plans: Candidates, hardware: Hardware, inputs: Array, weights: Array
    ) -> tuple[Array, Array]:
        """Returns the time and the kernels that dequantize a weight, or cast an input to fp32 and back."""
        quantization, size = self.profile.quantization, self.workload.graph.element_bytes
        upcasts = self.upcasts_input & (plans.master_weights == "fp32") & ~plans.compile
        moved = (
            self.is_quantized * quantization.traffic_bytes * weights + upcasts * 2 * (size + FP32) * inputs
        )
        kernels = self.is_quantized * quantization.kernels + 2 * upcasts
        return moved / hardware.achieved_bytes_per_s + kernels * hardware.efficiency.kernel_s, kernels


def is_fp8(workload: Workload, profile: CostProfile, op: Op) -> bool:
    assert op.matmul
    if op.kind == "experts":
        return workload.job.training.precision == "fp8" and profile.fp8_experts
    return op.matmul.number_format == "fp8" and not workload.hardware.is_cpu


def fp8_weight_names(workload: Workload, profile: CostProfile, group: LayerGroup) -> set[str]:
    ops = group.layer_type.ops
    return {op.matmul.weight for op in ops if op.matmul and is_fp8(workload, profile, op)}


def _trains(group: LayerGroup, op: Op) -> bool:
    assert op.matmul
    return next((p.trainable for p in group.layer_type.parameters if p.name == op.matmul.weight), True)


def _experts(group: LayerGroup, op: Op) -> int:
    block = block_of(group, op)
    return block.experts if block and op.kind == "experts" else 0


def _ends_its_layer(group: LayerGroup, op: Op) -> bool:
    """Whether only residuals and biases follow the matmul, so that backward does not need its output."""
    ops = group.layer_type.ops
    later = ops[next(index for index, other in enumerate(ops) if other is op) + 1 :]
    return all(other.fusion in ("residual", "bias") for other in later)
