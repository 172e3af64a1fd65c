"""The set-up behind scripts/autopar and scripts/test, on a checkout that pins nothing."""

import os
import shutil
import subprocess
import sys

from tests.helpers import ROOT


def test_the_venv_is_made_once_mended_and_updated(tmp_path):
    checkout = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    (checkout / "autopar").mkdir()
    (checkout / "autopar" / "__main__.py").write_text("import os, sys; print(sys.argv[1:], os.getcwd())")
    pins = checkout / "requirements.txt"
    pins.write_text("pip\n")
    (checkout / ".venv" / "bin").mkdir(parents=True)
    (checkout / ".venv" / "bin" / "python").symlink_to(tmp_path / "a python that is gone")

    def run():
        environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": "", "PIP_NO_INDEX": "1"}
        command = [checkout / "scripts" / "autopar", "two words"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    first, second = run(), run()
    assert first.stdout == second.stdout == f"['two words'] {tmp_path}\n"
    assert "Setting up" in first.stderr
    assert second.stderr == ""

    pins.write_text("./a-package-that-is-gone\n")
    failed = run()
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "run the command again" in failed.stderr

    pins.write_text("pip\n")
    mended = run()
    assert (mended.stdout, "Setting up" in mended.stderr) == (first.stdout, True)
