import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NAMES = "autograd bandpowers calibration channels covariance delensing estimators experiment foregrounds"
NAMES += " masks sphere"
PAGES = ["README.md", *(f"docs/{name}.md" for name in NAMES.split())]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w/.]+\.(?:md|py))", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
