"""Holds every #include to the layout table in docs/architecture.md."""

import posixpath
import re
from dataclasses import dataclass

INCLUDE_PATH = ["src/include", "src", ".", "ggml-kernels", "tools"]

# What a row that names some of these may take from outside the tree. Other rows may take anything.
SYSTEM_HEADERS = {
    "libc": r"(assert|ctype|errno|fenv|float|inttypes|limits|math|setjmp|signal|std[a-z]+|string|time"
    r"|dlfcn|fcntl|pthread|sched|unistd|(sys|linux)/\w+"
    r"|arm_neon|cpuid|immintrin)\.h",
    "OpenMP": r"omp\.h",
    "CUDA": r"(cuda|cublas)\w*\.h|type_traits|utility",
}


@dataclass
class Row:
    path: str
    allowed: tuple[str, ...]  # how the paths begin that it may include
    system: list[str]


def read_table(page: str) -> list[Row]:
    table = page.split("| May include |\n")[1].split("\n\n")[0]
    cells = [line.split("|")[1:-1] for line in table.splitlines()[1:]]
    paths = [first.strip(" `") for first, _, _ in cells]
    rows = []
    for i, (_, _, rule) in enumerate(cells):
        allowed = paths[i + 1 :] if "All below" in rule else re.findall("`(.+?)`", rule)
        system = [pattern for name, pattern in SYSTEM_HEADERS.items() if name in rule]
        rows.append(Row(paths[i], (paths[i], *allowed), system))
    return rows


def includes_of(path: str, sources: dict[str, str]) -> list[str]:
    """Each as its path, or as <name> if it is not in the tree."""
    found = []
    for quote, name in re.findall(r'^\s*#\s*include\s*([<"])(.+?)[>"]', sources[path], re.MULTILINE):
        folders = [posixpath.dirname(path), *INCLUDE_PATH] if quote == '"' else INCLUDE_PATH
        places = (posixpath.normpath(f"{folder}/{name}") for folder in folders)
        found.append(next((place for place in places if place in sources), f"<{name}>"))
    return found


def reach_of(path: str, sources: dict[str, str]) -> set[str]:
    """What it includes, also through the tools' headers, so that they are no back door to the library."""
    reached, pending = set(), [path]
    while pending:
        new = set(includes_of(pending.pop(), sources)) - reached
        reached |= new
        pending += [header for header in new if header.startswith("tools/")]
    return reached


def may_include(row: Row, path: str, header: str) -> bool:
    if not header.startswith("<"):
        return header.startswith(row.allowed)
    is_free = not row.system or "/tests/" in path
    return is_free or any(re.fullmatch(pattern, header[1:-1]) for pattern in row.system)


def find_faults(rows: list[Row], sources: dict[str, str], paths: list[str]) -> list[str]:
    """Of the files at `paths`. `sources` has the text of every file, by its path."""
    faults = []
    for path in paths:
        row = max((r for r in rows if path.startswith(r.path)), key=lambda r: len(r.path), default=None)
        if not row:
            faults.append(f"{path} has no row")
            continue
        headers = sorted(reach_of(path, sources))
        faults += [f"{path} includes {header}" for header in headers if not may_include(row, path, header)]
    return faults
