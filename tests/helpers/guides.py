"""Following a guide in docs/ as its reader does."""

import re
import shlex

from tests.helpers import ROOT


def guide(name):
    return (ROOT / "docs" / name).read_text()


def save_files(page, folder):
    """Writes each block that the page tells its reader to save, and returns the texts by file name."""
    files = dict(re.findall(r"Save this as `(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL))
    for name, text in files.items():
        (folder / name).write_text(text)
    return files


def commands_of(page, program="autopar"):
    """The arguments of each of the page's commands that start the program."""
    return [shlex.split(line) for line in re.findall(rf"(?m)^{program} (.*)$", page)]
