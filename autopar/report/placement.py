"""Where a plan's ranks lie: they fill nodes in the order tp, cp, dp, pp, and ep reuses the innermost."""

import numpy as np

from autopar.plan.plan import Plan


def axes_of(plan: Plan) -> dict[str, tuple[int, int]]:
    """Each axis's size, and the distance between neighbouring ranks of one group."""
    return {
        "pp": (plan.pp_size, plan.dp_size * plan.cp_size * plan.tp_size),
        "dp": (plan.dp_size, plan.cp_size * plan.tp_size),
        "cp": (plan.cp_size, plan.tp_size),
        "tp": (plan.tp_size, 1),
        "ep": (plan.ep_size, 1),
    }


def coordinates(plan: Plan, rank: int) -> dict[str, int]:
    return {axis: rank // stride % size for axis, (size, stride) in axes_of(plan).items() if size > 1}


def nodes_spanned(plan: Plan, devices_per_node: int) -> dict[str, int]:
    """Count, for each axis, the nodes that its widest group spans."""
    nodes = np.arange(plan.devices) // devices_per_node
    return {
        axis: int((np.diff(nodes.reshape(-1, size, stride), axis=1) > 0).sum(1).max()) + 1
        for axis, (size, stride) in axes_of(plan).items()
    }
