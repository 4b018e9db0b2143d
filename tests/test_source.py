import ast
import shutil
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from torchlens import ResourceError, source


def test_only_numerical_edits_change_the_digest(tmp_path, monkeypatch):
    for name in source.PACKAGES:
        package = Path(find_spec(name).origin).parent
        shutil.copytree(package, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(
        source, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / name / "__init__.py")
    )

    def changes(name):
        before = source.source_digest()
        with (tmp_path / "torchlens" / name).open("a") as file:
            file.write("#")
        return source.source_digest() != before

    shown = ["__init__.py", "cli/show.py", "analysis/figure.py", "analysis/report_plots.py"]
    shown += ["analysis/report.html.jinja", "bandpowers/debiasing.py", "model/.#noise.py"]
    assert not any(map(changes, shown)) and source.running_code() == source.LOADED
    numerical = ["estimators/bilinear.py", "model/data/planck2018.npz", "../torchlens_kernels/legendre.py"]
    assert all(map(changes, [*numerical, "io/formats.py", "analysis/measurement.py", "analysis/new.py"]))
    with pytest.raises(ResourceError, match="Restart"):
        source.running_code()


def test_numerical_code_takes_no_numbers_from_code_outside_the_digest():
    files = dict(source.numerical_files())
    inside = {name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in files}
    imported = {
        node.module.removeprefix("torchlens.")
        for path in files.values()
        if path.suffix == ".py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        and str(node.module).startswith("torchlens.")
        and node.module not in inside
    }
    plumbing = {"errors", "progress", "source", "writing", "io.write", "sphere.memory", "estimators.cost"}
    plumbing |= {f"analysis.{name}" for name in ("earlier", "figure", "outputs", "results", "store")}
    assert imported <= plumbing
