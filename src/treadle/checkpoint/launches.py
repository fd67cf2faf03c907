"""Record how a run was launched: the command line and the git commit."""

import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from treadle.checkpoint.redaction import redact_arguments

GIT_SECONDS = 10


def with_this_launch(earlier: list[dict[str, Any]], secrets: Iterable[str]) -> list[dict[str, Any]]:
    """Return a run's launches with this process's added, unless it repeats the latest."""
    main = sys.modules.get("__main__")
    spec, script = getattr(main, "__spec__", None), Path(getattr(main, "__file__", None) or "")
    # Only the program's name: its folder would show the user's home to the report's readers.
    program = ["python", "-m", spec.name.removesuffix(".__main__")] if spec else []
    program = program or [Path(name).name for name in sys.argv[:1]]
    command = shlex.join([*program, *redact_arguments(sys.argv[1:], secrets)])
    folder = script.parent if spec is None and script.suffix == ".py" else Path()
    launch = {"command": command.encode(errors="replace").decode()} | _git_state(folder)
    return earlier if earlier[-1:] == [launch] else [*earlier, launch]


def _git_state(folder: Path) -> dict[str, Any]:
    """Return the commit and whether tracked files differ from it; `None` outside a repository."""
    command = "git --no-optional-locks status --porcelain=v2 --branch --untracked-files=no"
    try:
        lines = subprocess.run(
            command.split(), cwd=folder, capture_output=True, check=True, timeout=GIT_SECONDS
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        lines = []
    heads = [line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid ")]
    if heads in ([], ["(initial)"]):
        return {"commit": None, "dirty": None}
    return {"commit": heads[0], "dirty": any(not line.startswith(b"#") for line in lines)}
