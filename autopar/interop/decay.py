"""`optimizer.no_decay` in the terms of each trainer: shapes, patterns of names, or keywords."""

import re

from autopar.graph.no_decay import ROLES, matching_names, named_parameters
from autopar.graph.records import ModelGraph

NORMS_AND_BIASES = ["norm", "bias"]
# torchtitan's models have names of their own, so only whole roles can be translated.
TORCHTITAN_PATTERNS = {
    "norm": r"norm\.weight$",
    "bias": r"[._]bias(_[A-Z]+)?$",
    "embedding": r"tok_embeddings\.",
}
# HyperParallel spares a parameter whose name holds a keyword, in any letter case. These are its default.
HYPER_PARALLEL_KEYWORDS = ["bias", "norm", "ln_"]
_TRAINER_PATTERN = re.compile(r"bias|layernorm|rmsnorm|(?:^|[._])norm(?:$|\.)", re.IGNORECASE)


def spared_by_megatron(graph: ModelGraph) -> set[str]:
    """Megatron has no flag for this: it always spares one-dimensional parameters and biases."""
    return {
        name
        for name, parameter in named_parameters(graph).items()
        if len(parameter.shape) == 1 or name.endswith(".bias")
    }


def spared_by_trainer(graph: ModelGraph) -> set[str]:
    """Transformers' Trainer spares parameters by name, and those of `nn.LayerNorm`, the norm with a bias."""
    parameters = named_parameters(graph)
    return {
        name
        for name, parameter in parameters.items()
        if _TRAINER_PATTERN.search(name)
        or (parameter.role == "norm" and f"{name.removesuffix('.weight')}.bias" in parameters)
    }


def as_roles(graph: ModelGraph, names: set[str]) -> tuple[str, ...] | None:
    """The roles that together select exactly these parameters, if any do."""
    selected = {role: matching_names(graph, role) for role in ROLES}
    roles = tuple(role for role in ROLES if names and selected[role] <= names)
    return roles if {name for role in roles for name in selected[role]} == names else None


def as_keywords(graph: ModelGraph, names: set[str]) -> list[str] | None:
    """HyperParallel's keywords for exactly these parameters: its usual ones, and then whole names."""
    if not names:
        return []
    known = [name for name, parameter in named_parameters(graph).items() if parameter.tied_to is None]

    def holding(keywords: list[str]) -> set[str]:
        return {name for name in known if any(keyword.lower() in name.lower() for keyword in keywords)}

    keywords = [keyword for keyword in HYPER_PARALLEL_KEYWORDS if holding([keyword]) <= names]
    keywords += sorted(names - holding(keywords))
    return keywords if holding(keywords) == names else None
