"""The site builds without a broken link, and its reference has every public name."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import treadle as td
import treadle.sklearn

ROOT = Path(__file__).parents[1]
OUTSIDE_THE_SITE = sorted(ROOT.glob("*.md"))
PAGES = [*OUTSIDE_THE_SITE, *sorted((ROOT / "docs").rglob("*.md"))]


def anchors_of(page):
    return set(re.findall(r' id="([^"]+)"', page.read_text(encoding="utf-8")))


def broken_links(page, site):
    for link in re.findall(r"\]\((?!https?:)([^)#]+)(?:#([^)]+))?\)", page.read_text("utf-8")):
        path, anchor = link
        built = (site / path.removeprefix("docs/")).with_suffix(".html")
        if not (ROOT / path).exists() or (anchor and anchor not in anchors_of(built)):
            yield page.name, *link


def test_the_site(tmp_path):
    """One test, so that the site is built once. The build checks the site's own links."""
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr

    assert not [link for page in OUTSIDE_THE_SITE for link in broken_links(page, tmp_path)]

    public = {f"{part.__name__}.{name}" for part in (td, treadle.sklearn) for name in part.__all__}
    for owner in (td.Trainer, td.Ensemble):
        public |= {f"treadle.{owner.__name__}.{name}" for name in dir(owner) if name[0] != "_"}
    assert not public.difference(*map(anchors_of, tmp_path.glob("reference/*.html")))

    for page in tmp_path.rglob("*.html"):
        fetched = re.findall(r"<(?:link|script|img|iframe)\b[^>]*>", page.read_text("utf-8"))
        assert not [tag for tag in fetched if re.search(r'(href|src)="(https?:)?//', tag)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_uses_only_names_that_exist(page):
    text = page.read_text(encoding="utf-8")
    for pattern, owner in ((r"\btd\.(\w+)", td), (r"`trainer\.(\w+)", td.Trainer)):
        assert not [name for name in re.findall(pattern, text) if not hasattr(owner, name)]
