"""Declares module families. A family has a baseline module, and variants that its arguments choose among."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from autopar.errors import InputError, suggest

LINEAR = "autopar.modules.LowPrecisionLinear"
EXPERTS = "autopar.modules.Experts"
CHUNKED_LOSS = "autopar.modules.ChunkedLoss"
FUSED = "autopar.modules.FusedProjections"

FLOAT8_ALIGNMENT = 16  # cuBLAS multiplies float8 matrices only if their dimensions are multiples of this.


@dataclass(frozen=True)
class Selector:
    """An argument of a target that chooses among a family's variants."""

    type: type
    _: KW_ONLY
    default: Any = None
    aliases: Sequence[str] = ()
    choices: Sequence[Any] = ()


@dataclass(frozen=True)
class Variant:
    """A class that builds the replacement when the selectors have the values in `when`.

    A `lossy` variant changes the mathematics, so `verify` compares it with itself on one process.
    """

    target: str
    _: KW_ONLY
    when: Mapping[str, Any] = field(default_factory=dict)
    lossy: bool = False


@dataclass(frozen=True)
class ModuleFamily:
    """A baseline module and its variants.

    The first variant whose `when` matches is built, or else the baseline.
    """

    baseline: str
    _: KW_ONLY
    selectors: Mapping[str, Selector] = field(default_factory=dict)
    variants: Sequence[Variant] = ()

    def __post_init__(self) -> None:
        names = [name for key, selector in self.selectors.items() for name in (key, *selector.aliases)]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"family {self.baseline}: {repeated!r} names two selectors; keep one")
        for key in (key for variant in self.variants for key in variant.when if key not in self.selectors):
            raise InputError(
                f"family {self.baseline}: a rule reads {key!r}, no selector; {suggest(key, names)}"
            )


_BUILT_IN = (
    ModuleFamily(
        LINEAR,
        selectors={
            "weight_format": Selector(str, default="fp8_e4m3", aliases=("weight_dtype",)),
            "act_format": Selector(str, default="fp8_e4m3", aliases=("activation_format",)),
            "is_fake_quantize": Selector(bool, default=False, aliases=("fake_quantize",)),
            "block_size": Selector(int),
        },
        variants=(
            Variant(
                "autopar.modules.linear.FakeQuantizedLinear", when={"is_fake_quantize": True}, lossy=True
            ),
            Variant("autopar.modules.linear.Float8Linear", lossy=True),
        ),
    ),
    ModuleFamily(
        EXPERTS,
        selectors={
            "implementation": Selector(str, default="grouped", aliases=("impl",), choices=("loop", "grouped"))
        },
        variants=(Variant("autopar.modules.experts.LoopedExperts", when={"implementation": "loop"}),),
    ),
    ModuleFamily(CHUNKED_LOSS, selectors={"chunks": Selector(int, default=8, aliases=("num_chunks",))}),
    ModuleFamily(FUSED),
)
_families = {family.baseline: family for family in _BUILT_IN}


def register_family(family: ModuleFamily) -> None:
    """Let a `replace_module` whose `_target_` is the family's baseline choose among its variants."""
    if not isinstance(family, ModuleFamily):
        raise InputError(f"register_family needs a ModuleFamily, not {type(family).__name__}")
    if _families.setdefault(family.baseline, family) != family:
        raise InputError(f"another family is already registered for {family.baseline}")


def family_of(path: str) -> ModuleFamily:
    """Return the family whose baseline is `path`. Any other target is a family without variants."""
    if path not in _families and path.startswith("autopar.modules."):
        raise InputError(f"_target_ {path} is no module family; {suggest(path, _families)}")
    return _families.get(path) or ModuleFamily(path)


def is_built_in(path: str) -> bool:
    return any(family.baseline == path for family in _BUILT_IN)
