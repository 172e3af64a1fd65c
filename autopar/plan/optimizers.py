"""Which parameters each optimizer treats in which way. The cost model and the runtime both follow this."""

from autopar.config.job import OptimizerSection
from autopar.graph.records import Parameter

NEWTON_SCHULZ_STEPS = 5
# The share of the steps over which `wsd` decays. More gains little (Hägele et al., arXiv:2405.18392).
WSD_DECAY_SHARE = 0.2


def is_muon_matrix(parameter: Parameter, section: str) -> bool:
    """Muon takes the layers' matrices. AdamW takes the rest."""
    is_matrix = len(parameter.shape) == (3 if parameter.role == "expert" else 2)
    return (
        is_matrix and section not in ("embedding", "head") and parameter.role not in ("embedding", "router")
    )


def state_count(optimizer: OptimizerSection, parameter: Parameter, section: str) -> int:
    """How many tensors of the parameter's size the optimizer keeps."""
    if optimizer.name == "sgd":
        return int(bool(optimizer.momentum))
    return 1 if optimizer.name == "muon" and is_muon_matrix(parameter, section) else 2
