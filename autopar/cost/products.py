"""Matrix products: a roofline whose efficiency follows the shape that each rank really multiplies."""

import numpy as np

from autopar.cost.parts import Member
from autopar.cost.points import Points
from autopar.cost.work import Table, Work, block_of, redone_selectively
from autopar.graph.records import Op
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.plan.workload import Workload

TILE = 128  # rows and columns of the output that one processor computes at a time
ROUNDING_PASSES = 24  # fake quantisation takes a dozen unfused fp32 ops
DTENSOR_LAUNCHES = 20  # the host time that DTensor adds to a product and the ops around it


def product_s(
    hardware: Hardware,
    rows: Array,
    inner: Array,
    outer: Array,
    groups: Array,
    rate: Array,
    element_bytes: Array,
) -> Array:
    """`groups` products of [rows, inner] by [inner, outer] in one kernel, at a peak `rate` in FLOP/s."""
    efficiency = hardware.efficiency
    padded = np.maximum(rows, TILE / 2) * np.maximum(outer, TILE / 2) if hardware.processors else rows * outer
    # The last wave of tiles leaves half of the processors idle, on average.
    outputs = groups * padded + hardware.processors / 2 * TILE**2
    arithmetic_s = 2 * outputs * (inner + efficiency.matmul_ramp) / rate
    moved = groups * (rows * inner + inner * outer + rows * outer) * element_bytes
    return np.maximum(arithmetic_s, moved / hardware.achieved_bytes_per_s) + efficiency.kernel_s


class Products(Table):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, lambda member: [op for op in member.kind.ops if op.product])
        self.inner = self.row(lambda _, op: op.product.inner)
        self.outer = self.row(lambda _, op: op.product.outer)
        self.splits_inner = self.row(lambda _, op: op.product.splits_inner, bool)
        self.is_fp32 = self.row(lambda _, op: op.product.is_fp32, bool)
        self.is_fp8 = self.row(lambda _, op: is_fp8(workload, op), bool)
        self.is_cast = self.is_fp8 | self.row(lambda _, op: bool(op.product.number_format), bool)
        self.is_looped = self.row(lambda _, op: op.product.is_looped, bool)
        chunks = workload.graph.loss_chunks
        self.chunks = self.row(lambda member, _: chunks * (member.kind.part == "head"))
        self.trains = self.row(_trains)
        self.has_input_grad = self.row(lambda _, op: op.product.backward_products) - self.trains
        self.experts = self.row(_experts)
        self.is_kept = self.row(_is_kept_selectively) * redone_selectively(workload)
        stops_early = workload.engine.recompute_stops_early
        self.is_redone = 1 - self.row(_ends_its_layer) * stops_early

    def price(self, points: Points, hardware: Hardware) -> Work:
        efficiency = hardware.efficiency
        tokens, width = self.ways(points)
        groups = np.maximum(self.experts / points.ep_size, 1)
        rows = self.at("flops", points, tokens) / (2 * self.inner * self.outer * groups)
        inner = self.inner / np.where(self.splits_inner, width, 1)
        outer = self.outer / np.where(self.splits_inner, 1, width)
        rate = np.where(self.is_fp32, hardware.fp32_flops_per_s, hardware.flops_per_s) * efficiency.matmul
        fp8_rate = 1 if hardware.fp8_flops_per_s is None else hardware.fp8_flops_per_s
        rate = np.where(self.is_fp8, fp8_rate * efficiency.fp8_matmul, rate)
        size = np.where(self.is_fp32, 4, 2)
        # float8 reads each operand for its scale, reads it again, and writes it twice, once transposed.
        passes = np.where(self.is_fp8, self._cast_passes(), ROUNDING_PASSES)
        cast_s = self.is_cast * groups * passes * size / hardware.achieved_bytes_per_s
        calls = np.where(self.is_looped, groups, np.maximum(self.chunks, 1))
        some_groups, some_rows = np.where(self.is_looped, 1, groups), rows / np.maximum(self.chunks, 1)

        def products_s(height: Array, depth: Array, breadth: Array) -> Array:
            return calls * product_s(hardware, height, depth, breadth, some_groups, rate, size)

        forward_s = products_s(some_rows, inner, outer) + cast_s * inner * (rows + outer)
        # A chunked head is redone in backward, and sums its chunks' weight gradients.
        input_grad_s = (
            products_s(some_rows, outer, inner) + cast_s * rows * outer + (self.chunks > 0) * forward_s
        )
        summing_s = 3 * self.chunks * inner * outer * size / hardware.achieved_bytes_per_s
        output_bytes = self.at("output_bytes", points, tokens) / np.where(self.splits_inner, 1, width)
        on_dtensors = np.array([bool(block and block.on_dtensors) for block in self.blocks], bool)
        launches = np.maximum(
            calls, groups * self.workload.engine.loops_over_experts / self.workload.engine.launches_per_kernel
        )
        kernels = launches * (1 + 2 * self.is_cast) + on_dtensors * DTENSOR_LAUNCHES
        return self.summed(
            points,
            Work(
                forward_s=forward_s,
                input_grad_s=self.has_input_grad * input_grad_s,
                weight_grad_s=self.trains * (products_s(inner, some_rows, outer) + summing_s),
                forward_kernels=kernels,
                backward_kernels=kernels * (self.has_input_grad + self.trains),
                selective_s=forward_s * self.is_redone * (redone_selectively(self.workload) - self.is_kept),
                full_s=forward_s * self.is_redone,
                selective_bytes=self.is_kept * output_bytes,
                scratch_bytes=groups * some_rows * (inner + outer) * size,
            ),
        )

    def _cast_passes(self) -> float:
        is_fused = self.workload.job.training.compile or self.workload.engine.keeps_fp8_inputs
        return 2.0 if is_fused else 8.0


def is_fp8(workload: Workload, op: Op) -> bool:
    assert op.product
    if op.kind == "experts":
        return workload.job.training.precision == "fp8" and workload.engine.fp8_experts
    return op.product.number_format == "fp8" and not workload.hardware.is_cpu


def _trains(member: Member, op: Op) -> bool:
    assert op.product
    return next((p.trainable for p in member.kind.parameters if p.name == op.product.weight), True)


def _experts(member: Member, op: Op) -> int:
    block = block_of(member, op)
    return block.experts if block and op.kind == "experts" else 0


def _is_kept_selectively(member: Member, op: Op) -> bool:
    return any(op is kept for kept in [other for other in member.kind.ops if other.kind == "matmul"][::2])


def _ends_its_layer(member: Member, op: Op) -> bool:
    """Then backward needs nothing that it computes."""
    ops = member.kind.ops
    later = ops[next(index for index, other in enumerate(ops) if other is op) + 1 :]
    return all(other.fusion in ("residual", "bias") for other in later)
