"""Runs the suite at both ends of the supported versions of Python, PyTorch and Transformers.

    scripts/python scripts/checks/versions.py FOLDER [--end lowest] [PYTEST_ARGUMENT ...]

Each end gets a virtual environment in FOLDER, of about 6 GB, which later runs reuse. Delete it to take newer
releases. Other arguments go to pytest; without any, both tiers run.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
PYTHONS = {"lowest": "3.11", "highest": "3.12"}
# The lowest end takes these at their lower bounds. pip takes the newest allowed release of everything else.
HELD_DOWN = ("torch", "transformers", "huggingface-hub", "datasets", "peft", "torchao")


def requirements(end: str) -> list[str]:
    """Lists what pyproject.toml requires, with every extra."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    lines = sorted({*project["dependencies"], *extras})
    return [at_lower_bound(line) for line in lines] if end == "lowest" else lines


def at_lower_bound(line: str) -> str:
    requirement = Requirement(line)
    if requirement.name not in HELD_DOWN:
        return line
    (bound,) = (clause.version for clause in requirement.specifier if clause.operator == ">=")
    return f"{requirement.name}=={bound}"


def make_environment(end: str, folder: Path) -> None:
    wanted, installed = requirements(end), folder / "installed.txt"
    if installed.exists() and installed.read_text().splitlines() == wanted:
        return
    if not (folder / "pyvenv.cfg").exists():
        name = f"python{PYTHONS[end]}"
        python = shutil.which(name)
        if python is None or subprocess.run([python, "-m", "venv", folder]).returncode:
            sys.exit(f"cannot make {folder} with {name}; put a working {name} on PATH")
    installed.unlink(missing_ok=True)
    pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile"]
    if subprocess.run([*pip, *wanted]).returncode:
        sys.exit(f"pip could not fill {folder}; mend the cause above and run the command again")
    installed.write_text("\n".join(wanted) + "\n")


def run_suite(folder: Path, arguments: list[str]) -> int:
    """Runs pytest so that the commands and ranks that it starts also use `folder`, and this checkout."""
    path = os.pathsep.join([str(folder / "bin"), os.environ["PATH"]])
    # pip compiled nothing, so without kept bytecode every process would compile PyTorch's sources again.
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    command = [folder / "bin" / "python", "-m", "pytest", "-n", "2", "--dist", "loadfile", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--end", choices=list(PYTHONS), help="only this end")
    options, for_pytest = parser.parse_known_args()
    statuses = {}
    for end in [options.end] if options.end else PYTHONS:
        folder = options.folder.absolute() / end
        print(f"The {end} versions, in {folder}", flush=True)
        make_environment(end, folder)
        statuses[end] = run_suite(folder, for_pytest or ["tests"])
    for end, status in statuses.items():
        print(f"{end}: {'FAILED' if status else 'passed'}")
    return int(any(statuses.values()))


if __name__ == "__main__":
    sys.exit(main())
