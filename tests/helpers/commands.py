"""The command line, run in this process: ranks then come from a fork server that has started already."""

import sys
from unittest.mock import patch

from autopar.cli.main import main


def run_command(capfd, *words, status=0):
    """What the command and its ranks printed."""
    capfd.readouterr()
    with patch.object(sys, "argv", ["autopar", *map(str, words)]):
        try:
            main()
            found = 0
        except SystemExit as stop:
            found = stop.code or 0
    printed = capfd.readouterr()
    assert found == status, printed.err
    return printed
