import sys

import pytest

from abele.cli import main


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command here, and gives its exit status or message, its stdout and its stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["abele", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run
