"""One rank's training step on an accelerator that holds no values, but is as strict about placement as CUDA.

The device is PyTorch's PrivateUse1 with fake tensors, and the other ranks are its fake process group.
Registering a device cannot be undone, so all this runs in a process of its own.
"""

import traceback
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from autopar.compat.fake_tensors import FakeTensor, FakeTensorMode, fake_group
from autopar.compat.pytorch import GROUPED_MATMUL, READ_VALUE, TorchDispatchMode, is_in_backward, tree_leaves
from autopar.launch.starting import run_ranks
from autopar.measuring import fake_step
from autopar.parallel import apply, batch, mesh
from autopar.parallel import rows as rows_module
from autopar.parallel.blueprint import blueprint_of
from autopar.plan.workload import workload_of
from autopar.training.state import TrainingState

_TYPE = "card"
_REAL = (torch.Tensor, torch.nn.Parameter)
_COPIES = (torch.ops.aten.copy_.default, torch.ops.aten._foreach_copy_.default)


class HostTensorError(RuntimeError):
    pass


def in_a_process(function, cases):
    """`function(**case)` by each case's name, or the text of its error."""
    return run_ranks(_each, 1, function, cases)[0]


def _each(function, cases):
    dist.destroy_process_group()
    _setup_privateuseone_for_python_backend(_TYPE, _DeviceModule())
    dist.Backend.backend_capability["fake"].append(_TYPE)
    torch._C._set_only_lift_cpu_tensors(True)  # so that a dispatch mode sees torch.tensor's move to a device
    outcomes = {}
    for name, case in cases.items():
        try:
            outcomes[name] = function(**case)
        except Exception:
            outcomes[name] = traceback.format_exc()
    return outcomes


class _Idle:
    """A stream or an event of a device on which nothing takes time."""

    def __init__(self, *args, **kwargs):
        pass

    def _nothing(self, *args):
        return self

    record = record_event = wait = wait_event = wait_stream = synchronize = query = _nothing


class _DeviceModule(_DummyBackendModule):
    Stream = Event = current_stream = _Idle

    def stream(self, stream):
        return nullcontext()

    device = stream

    def get_rng_state(self, device=None):
        return torch.zeros(1)

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


class _OnDevice(TorchDispatchMode):
    """Tensors on the device are fake. Those on the host are real until a device's values reach them."""

    def __init__(self):
        super().__init__()
        self.fake, self.ops = FakeTensorMode(allow_non_fake_inputs=True), Counter()
        self.truth = False  # of any condition that is read from the device

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # its local ops come back here
        try:
            return self._run(op, args, kwargs or {})
        except Exception:
            if is_in_backward():  # where this device's Python guard aborts the process, and loses the error
                traceback.print_exc()
            raise

    def _run(self, op, args, kwargs):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        _check_placement(op, tensors)
        if op is READ_VALUE and isinstance(args[0], FakeTensor):
            return 1e6 if args[0].is_floating_point() else self.truth  # a norm is large enough to be clipped
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if any(tensor.device.type == _TYPE for tensor in tensors):
            self.ops[op.overloadpacket.__name__] += 1
        if op is torch.ops.aten._efficient_attention_backward.default:  # PyTorch's fake kernel is broken
            return *(torch.empty_like(tensor) for tensor in args[1:4]), None
        if op is torch.ops.aten._fused_sgd_.default:  # which has no fake kernel, and changes only values
            return None
        if op is GROUPED_MATMUL:
            op = fake_step._grouped_matmul
        if getattr(kwargs.get("device"), "type", None) != _TYPE:
            return op(*args, **kwargs)
        # Given only real tensors, the fake mode would try to compute a real result on the device.
        args = [self.fake.from_tensor(item) if type(item) in _REAL else item for item in args]
        with self.fake:
            return op(*args, **kwargs)


def _check_placement(op, tensors):
    on_host = [tensor for tensor in tensors if tensor.device.type == "cpu"]
    if on_host and op.namespace in ("c10d", "_c10d_functional"):
        raise HostTensorError(f"{op} sends a tensor that is on the host, which NCCL refuses")
    uses_device = any(tensor.device.type == _TYPE for tensor in tensors)
    # CUDA's kernels accept a scalar from the host.
    if uses_device and op not in _COPIES and any(tensor.dim() for tensor in on_host):
        raise HostTensorError(f"{op} mixes tensors on the host and on the device")


def _has_flash(asked):
    query, value = asked.query, asked.value
    return query.dtype != torch.float32 and query.shape[-1] == value.shape[-1] <= 256


def _has_efficient(asked):
    return asked.query.shape[1] == asked.key.shape[1]


def on_the_device(function):
    """Calls `function(device)`, and gives how often each op ran on the device."""
    with _OnDevice() as mode:
        function(torch.device(_TYPE, 0))
    return dict(mode.ops)


def train_step(job, rank=0, packed=False, plant=None):
    """Builds and trains; gives how often each op ran on the device. `plant` breaks the model."""
    layouts = {}
    if job.optimizer.name == "muon":  # it asks the other ranks what they hold
        for other in set(range(job.cluster.devices)) - {rank}:
            with suppress(_LayoutKnown):
                _train_step(job, other, packed, plant, layouts)
    return _train_step(job, rank, packed, plant, layouts)


class _LayoutKnown(Exception):
    pass


def _train_step(job, rank, packed, plant, layouts):
    blueprint, mode, check = blueprint_of(workload_of(job)), _OnDevice(), batch._check

    def gather_layouts(found, own, group):
        layouts[rank] = own
        if len(layouts) < dist.get_world_size():
            raise _LayoutKnown
        found[:] = [layouts[each] for each in dist.get_process_group_ranks(group)]

    def check_then_pack(*args):
        mode.truth = False
        check(*args)
        mode.truth = packed  # the next condition that is read is whether rows hold several documents

    def alike_on_each_rank(number, own_mesh, exchange=rows_module._of_each_dp_rank):
        return [number] * len(exchange(number, own_mesh))  # the exchange runs, but has no values to give

    stand_ins = [
        (rows_module, "_of_each_dp_rank", alike_on_each_rank),
        (apply, "build_mesh", lambda plan, _: mesh.build_mesh(plan, torch.device(_TYPE, 0))),
        (batch, "_check", check_then_pack),
        (dist, "all_gather_object", gather_layouts),
        (torch.cuda, "default_generators", [torch.Generator()]),
        (torch.backends.cuda, "can_use_flash_attention", _has_flash),
        (torch.backends.cuda, "can_use_efficient_attention", _has_efficient),
        (torch.Tensor, "pin_memory", lambda tensor: tensor),
        (FakeTensor, "tolist", lambda tensor: torch.ones(tensor.shape).tolist()),
    ]
    with ExitStack() as stack:
        for context in (fake_group(rank, blueprint.plan.devices), fake_step._fakes_kept_selectively(), mode):
            stack.enter_context(context)
        for stand_in in stand_ins:
            stack.enter_context(patch.object(*stand_in))
        model = apply.build_parallel_model(job, blueprint)
        fake_step._balance_routing(model)
        if plant:
            plant(model)
        state = TrainingState(job, model, is_pretrained=False)
        rows = {
            "input_ids": torch.ones(job.training.global_batch_size, job.training.seq_len, dtype=torch.long)
        }
        state.take_step(0, rows)
        trained = dict(mode.ops)
        if blueprint.plan.pp_size > 1:  # which evaluates by code of its own
            model.evaluate(rows)
        state.is_finite()
    return trained
