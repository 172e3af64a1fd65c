"""The slow tier, as a pytest plugin. A run that names no path and no marker leaves these files out."""

from pathlib import Path

import pytest

# Each of these takes about 15 s or more, mostly in starting ranks or in brute force. Whole files are listed,
# since their tests share the ranks of one fixture. A single test can also be marked `slow`.
SLOW_FILES = frozenset(
    Path(__file__).parent / name
    for name in (
        "codegen/test_training.py",
        "interop/test_launch.py",
        "launch/test_nodes.py",
        "launch/test_starting.py",
        "measuring/test_launching.py",
        "models/test_source.py",
        "modules/test_matching.py",
        "parallel/test_checkpoints.py",
        "parallel/test_compile.py",
        "parallel/test_compiled_recompute.py",
        "parallel/test_device_placement.py",
        "parallel/test_footprint.py",
        "parallel/test_frozen.py",
        "parallel/test_handlers.py",
        "parallel/test_hooks.py",
        "parallel/test_images.py",
        "parallel/test_lora.py",
        "parallel/test_narrow_reduction.py",
        "parallel/test_nccl_rules.py",
        "parallel/test_overlap.py",
        "parallel/test_overrides.py",
        "parallel/test_own_loop.py",
        "parallel/test_own_loss.py",
        "parallel/test_own_models.py",
        "parallel/test_parity.py",
        "parallel/test_recompute_by_module.py",
        "parallel/test_short_rows.py",
        "parallel/test_tensor_overlap.py",
        "recovery/test_stepping_down.py",
        "search/test_properties.py",
        "search/test_solver.py",
        "search/test_study.py",
        "training/test_checkpoints.py",
        "training/test_ctrl_c.py",
        "training/test_epochs.py",
        "training/test_fine_tuning.py",
        "training/test_image_runs.py",
        "training/test_loop.py",
        "training/test_optimizer.py",
        "training/test_tutorial.py",
        "verify/test_fidelity.py",
        "verify/test_twin.py",
        "verify/test_twin_images.py",
        "verify/test_verify.py",
        "weights/test_saving.py",
    )
)


def pytest_configure(config):
    if config.args_source is pytest.Config.ArgsSource.TESTPATHS and not config.option.markexpr:
        config.option.markexpr = "not slow"


def pytest_itemcollected(item):
    if item.path in SLOW_FILES:
        item.add_marker(pytest.mark.slow)


def pytest_terminal_summary(terminalreporter, config):
    if config.option.markexpr == "not slow":
        terminalreporter.write_line("The slow tier was left out. `scripts/test tests` runs both tiers.")
