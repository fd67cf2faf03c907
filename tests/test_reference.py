import re
import runpy
from pathlib import Path

import pytest

import treadle as td

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "build_reference.py"))
    stored = script["PAGE"].read_text(encoding="utf-8")
    assert stored == script["build"](), "Run python docs/build_reference.py."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_uses_only_names_that_exist(page):
    text = page.read_text(encoding="utf-8")
    for pattern, owner in ((r"\btd\.(\w+)", td), (r"`trainer\.(\w+)", td.Trainer)):
        assert not [name for name in re.findall(pattern, text) if not hasattr(owner, name)]
