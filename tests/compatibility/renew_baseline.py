"""Adds to the baseline what the header, the commands and the server have gained. It takes nothing away."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from compatibility import abi, commands

from support.programs import REPOSITORY

BASELINE = Path(__file__).parent / "baseline"
HEADER = (REPOSITORY / "src" / "include" / "infer.h").read_text()
VERSION = re.findall(r'#define INFER_VERSION +"(.*)"', HEADER)[0]


def main() -> None:
    parts = {
        "infer.abi": (lambda old: abi.breaks(old, HEADER), lambda: abi.describe(HEADER)),
        "flags.txt": (commands.lost_flags, commands.describe_flags),
        "routes.txt": (commands.lost_routes, commands.describe_routes),
    }
    for name, (find_losses, describe) in parts.items():
        path = BASELINE / name
        if path.exists() and (losses := find_losses(path.read_text())):
            sys.exit(f"{name} stays as it is, since this would break its promise:\n{losses}")
        path.write_text(describe())
    (BASELINE / "version.txt").write_text(f"{VERSION}\n")


if __name__ == "__main__":
    main()
