import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^( *)```python\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("docs/recipes/*.md")),
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_snippets_of_a_page_run_in_order(page, tmp_path, monkeypatch, quick_compiler):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for snippet in SNIPPET.finditer(text):
        # Blank lines in front make a traceback give the page's own line numbers.
        code = "\n" * text.count("\n", 0, snippet.start(2)) + textwrap.dedent(snippet[2])
        exec(compile(code, page, "exec"), namespace)
