"""Bring .venv to the versions in requirements.txt. scripts/python runs this when they differ."""

import fcntl
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
PINS = ROOT / "requirements.txt"
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
INSTALLED = VENV / "installed.txt"  # the pins of the last install that finished
INSTALLING = VENV / "installing"  # left by an interrupted one, which may have written half a package


def is_sound() -> bool:
    if INSTALLING.exists() or not PYTHON.exists() or not (VENV / "pyvenv.cfg").exists():
        return False
    return subprocess.run([PYTHON, "-m", "pip", "--version"], capture_output=True).returncode == 0


def install(pins: bytes) -> None:
    print(f"Setting up {VENV} from {PINS.name}; the first time takes a few minutes.", flush=True)
    if not is_sound() and subprocess.run([sys.executable, "-m", "venv", "--clear", VENV]).returncode:
        sys.exit(f"cannot make {VENV}; on Debian and Ubuntu, install python3-venv")
    INSTALLED.unlink(missing_ok=True)
    INSTALLING.touch()
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    status = subprocess.run([*pip, "-r", PINS]).returncode
    if status >= 0:  # pip ended by itself
        INSTALLING.unlink()
    if status:
        sys.exit(f"pip could not install {PINS}; mend the cause above and run the command again")
    for packages in VENV.glob("lib/python*/site-packages"):
        # Relative, so that `import autopar` survives moving the checkout.
        (packages / "autopar.pth").write_text("../../../..\n")
    INSTALLED.write_bytes(pins)


def main() -> None:
    with PINS.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # a second command waits for the first one's install
        pins = file.read()
        if not (PYTHON.exists() and INSTALLED.exists() and INSTALLED.read_bytes() == pins):
            install(pins)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
