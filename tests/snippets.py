"""Run the `python` blocks of a page of the manual."""

import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^( *)```python\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


def run_page(page):
    """Run the blocks in order, and return the names that they define."""
    # The compiler looks a function's globals up by the name of its module.
    name = "_".join(re.findall(r"\w+", str(page.relative_to(ROOT))))
    sys.modules[name] = ModuleType(name)
    text, namespace = page.read_text(encoding="utf-8"), vars(sys.modules[name])
    for snippet in SNIPPET.finditer(text):
        # Blank lines in front make a traceback give the page's own line numbers.
        code = "\n" * text.count("\n", 0, snippet.start(2)) + textwrap.dedent(snippet[2])
        exec(compile(code, page, "exec"), namespace)
    return namespace
