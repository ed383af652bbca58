"""`ggnb demo`: JupyterLab on a copy of the course."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from ggnb._core.assets import built
from ggnb._core.errors import require
from ggnb._formats.guard import replacing
from ggnb._formats.kinds import kind_of

_TOUR = "01-tour.ipynb"


def run(args: Namespace) -> None:
    require("jupyterlab", "ggnb demo", "lab")
    folder = Path(args.dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for source in built("_course", "Install it again with `pip install .`.").iterdir():
        # A copy from an earlier visit may hold the user's work.
        if source.is_file() and not (folder / source.name).exists():
            with replacing(folder / source.name, kind_of(source)) as file:
                file.write(source.read_bytes())
    os.chdir(folder)
    as_root = ["--allow-root"] if os.geteuid() == 0 else []
    landing = f"--LabApp.default_url=/lab/tree/{_TOUR}"
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", landing, *as_root, *args.program])
