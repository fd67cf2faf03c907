"""What the site's build needs beyond `mkdocs.yml`: a mkdocs hook and a griffe extension."""

import re
from pathlib import Path

import griffe

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def on_config(config):
    """Fill the navigation's recipes section with the pages in `recipes/`, the index first."""
    pages = Path(config.docs_dir).glob("recipes/*.md")
    names = sorted((page.name for page in pages), key=lambda name: (name != "index.md", name))
    section = next(entry for entry in config.nav if "Recipes" in entry)
    section["Recipes"] = [f"recipes/{name}" for name in names]
    if not names:
        config.nav.remove(section)


class FenceDoctests(griffe.Extension):
    """Show a docstring's examples as code. Markdown would take `>>>` for a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
