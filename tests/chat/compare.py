"""Renders with infer and with jinja2, and lists the differences. Needs transformers and jinja2.

    compare.py FOLDER...      each *.jinja there, with many conversations
    compare.py --random N     N generated templates

Exits with 1 if a prompt is wrong, or if infer refuses a folder's template that jinja2 renders.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import random
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import oracle
import random_templates
from conversations import CONVERSATIONS, random_conversation
from language_cases import VARIABLES

BUILD_DIR = Path(os.environ.get("INFER_BUILD_DIR", Path(__file__).resolve().parents[2] / "build"))
EQUAL, BOTH_REFUSE, WRONG = "equal", "refused by both", "wrong"
INFER_REFUSES, JINJA2_REFUSES = "refused by infer alone", "refused by jinja2 alone"

Verdicts = dict[str, list[str]]  # by source, one for each request


def render_pairs(sources: list[str], requests: list[dict[str, Any]]) -> list[tuple[bool, str]]:
    """For each template and each request: whether infer rendered it, and the prompt or the error."""
    job = json.dumps({"templates": sources, "requests": [json.dumps(request) for request in requests]})
    program = BUILD_DIR / "tests" / "chat" / "render_pairs"
    output = io.BytesIO(
        subprocess.check_output([program], input=job.encode(), env={**os.environ, "TZ": "UTC0"})
    )
    outcomes = []
    for header in output:
        status, n_bytes = map(int, header.split())
        outcomes.append((status == 0, output.read(n_bytes).decode(errors="replace")))
    return outcomes


def verdict_of(expected: str | None, rendered: bool, text: str) -> str:
    if expected is None:
        return JINJA2_REFUSES if rendered else BOTH_REFUSE
    return INFER_REFUSES if not rendered else EQUAL if text == expected else WRONG


def show(heading: str, expected: str | None, found: str) -> None:
    """Prints both texts from just before they part."""
    n_same = next((i for i, c in enumerate(expected or "") if found[i : i + 1] != c), len(expected or ""))
    part = slice(max(0, n_same - 30), n_same + 100)
    print(f"{heading}\n    jinja2: {expected and expected[part]!r}\n    infer:  {found[part]!r}")


def compare(templates: dict[str, str], requests: dict[str, dict[str, Any]], listed: set[str]) -> Verdicts:
    """`templates` maps sources to their names. Prints the renders whose verdict is `listed`."""
    outcomes = iter(render_pairs(list(templates), list(requests.values())))
    verdicts: Verdicts = {source: [] for source in templates}
    for source, name in templates.items():
        for title, request in requests.items():
            expected = oracle.render_chat(source, request)
            rendered, text = next(outcomes)
            verdict = verdict_of(expected, rendered, text)
            verdicts[source].append(verdict)
            if verdict in listed:
                show(f"{verdict}: {name} {title}", expected, text)
    return verdicts


def tally(verdicts: Verdicts) -> Counter[str]:
    counts = Counter(verdict for row in verdicts.values() for verdict in row)
    parts = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    print(f"{len(verdicts)} templates, {sum(counts.values())} renders: {parts}")
    return counts


def compare_folders(folders: list[Path], seed: int, n_conversations: int) -> bool:
    paths = [path for folder in folders for path in sorted(folder.glob("*.jinja"))]
    chance = random.Random(seed)
    requests = CONVERSATIONS | {f"random {i}": random_conversation(chance) for i in range(n_conversations)}
    templates = {path.read_text("utf-8"): path.name for path in paths}
    verdicts = compare(templates, requests, {WRONG, INFER_REFUSES, JINJA2_REFUSES})
    for source, name in templates.items():
        if EQUAL not in verdicts[source]:
            print(f"never rendered: {name}")
    counts = tally(verdicts)
    return counts[EQUAL] > 0 and not counts[WRONG] and not counts[INFER_REFUSES]


def compare_random(count: int, seed: int, lists_refusals: bool) -> bool:
    warnings.simplefilter("ignore")  # Python's, about the code that jinja2 makes of nonsense
    generator = random_templates.Generator(seed)
    templates = {source: repr(source) for source in (generator.template() for _ in range(count))}
    listed = {WRONG, INFER_REFUSES, JINJA2_REFUSES} if lists_refusals else {WRONG}
    counts = tally(compare(templates, {"": VARIABLES}, listed))
    return counts[EQUAL] > 0 and not counts[WRONG]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--random", type=int, metavar="N")
    parser.add_argument("--conversations", type=int, default=100, help="random ones, beside the fixed ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--refusals", action="store_true", help="with --random, list what one side refuses")
    options = parser.parse_args()
    if bool(options.folders) == bool(options.random):
        parser.error("give folders or --random")
    if options.random:
        return not compare_random(options.random, options.seed, options.refusals)
    return not compare_folders(options.folders, options.seed, options.conversations)


if __name__ == "__main__":
    sys.exit(main())
