"""Asking grammar_probe what a grammar or schema accepts, and for random samples of it."""

from __future__ import annotations

import json
import subprocess
from typing import Any

from support.programs import BUILD_DIR, TIMEOUT_SECONDS

ARGUMENT, UNSUPPORTED = 1, 5  # of infer_status

Job = dict[str, Any]


def ask_all(jobs: list[Job]) -> list[Job]:
    done = subprocess.run(
        [BUILD_DIR / "tests" / "sample" / "grammar_probe"],
        input=json.dumps(jobs).encode(),
        stdout=subprocess.PIPE,
        timeout=TIMEOUT_SECONDS,
        check=True,
    )
    return json.loads(done.stdout)


def ask(**job: Any) -> Job:
    return ask_all([job])[0]


def spell(value: Any, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=False, **options)
