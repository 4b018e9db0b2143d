from pathlib import Path

import pytest
from typer.testing import CliRunner

from torchlens.cli.commands import app


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command in an empty folder. Returns its output, or with `fails` its one line of error."""
    monkeypatch.chdir(tmp_path)

    def command(line, fails=False):
        result = CliRunner().invoke(app, line, catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        if not fails:
            return result.stdout
        message = result.stderr.splitlines()[-1]
        assert message.startswith("Error: ")
        return message

    return command


@pytest.fixture
def configure(run):
    """Writes c.toml: a tiny sky, with lines for the top and for [experiment], and splits if asked."""

    def write(top="", experiment="", tables="", splits=0, preset="s4-p"):
        data = f"[data]\nsplits = {[f's{index}.fits' for index in range(splits)]}" if splits else ""
        text = f"shrink = 50\n{top}\n[experiment]\npreset = '{preset}'\n{experiment}\n{data}\n{tables}\n"
        Path("c.toml").write_text(text)

    return write
