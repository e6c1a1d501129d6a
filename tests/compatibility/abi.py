"""The ABI of infer.h as libabigail sees it, and whether one header can stand in for another.

The header is described through a stand-in library with empty functions. So nothing of the real one's inside,
its kernel layers or its compiler flags gets in, and the handles stay opaque. cli_library checks that the real
one exports the same functions.
"""

from __future__ import annotations

import copy
import os
import re
import subprocess
import tempfile
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

CC = os.environ.get("CC", "cc")
ABIDW_FLAGS = (
    "--no-architecture",
    "--no-comp-dir-path",
    "--no-corpus-path",
    "--no-elf-needed",
    "--no-parameter-names",
    "--no-show-locs",
    "--type-id-style",
    "hash",
)


class HeaderError(Exception):
    pass


def stand_in(header: str) -> str:
    """Macros and anonymous enums leave no trace in a library, so one more function takes them as an enum."""
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    macros = re.findall(r"^#define (INFER_\w+) +(?:\d+|INT32_MAX) *$", code, re.MULTILINE)
    names = [name for name in re.findall(r"\b(INFER_\w+) =", code) + macros if name != "INFER_VERSION_NUMBER"]
    functions = re.findall(r"^INFER_API ([^;]+);", code, re.MULTILINE)
    enum = "enum constants {" + ", ".join(f"{name}_ = {name}" for name in names) + "};"
    functions.append("void take_constants(enum constants value)")
    return "\n".join(['#include "infer.h"', enum, *(f"{f} {{ __builtin_trap(); }}" for f in functions), ""])


def describe(header: str, compiler: str = CC) -> str:
    """Refuses hidden padding, in which an appended field would not change a struct's size."""
    if re.search(r"pragma +pack|\(\((packed|aligned)|[aA]lignas", header):
        raise HeaderError("the header sets its own padding or alignment, which libabigail would overlook")
    header = "struct any;\n" + header.replace("const void *", "const struct any *")  # or it loses the const
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "infer.h").write_text(header)
        Path(folder, "infer.c").write_text(stand_in(header))
        flags = ("-std=c11", "-gdwarf-4", "-Werror=padded", "-fPIC", "-shared", "-nostdlib")
        for command in ([compiler, *flags, "infer.c", "-o", "infer.so"], ["abidw", *ABIDW_FLAGS, "infer.so"]):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                raise HeaderError(done.stderr)
        return done.stdout


def constants(corpus: Element) -> dict[str, str]:
    return {item.attrib["name"].removesuffix("_"): item.attrib["value"] for item in corpus.iter("enumerator")}


def field_name(member: Element) -> str:
    return member[0].attrib["name"]


def drop_additions(new: Element, old: Element) -> None:
    """Takes out what a later version may add. abidiff's own suppressions would also hide a struct's other
    changes, and cannot tell the structs that may grow from those that are final."""
    known = {constant.get("name") for constant in old.iter("enumerator")}
    for enum in new.iter("enum-decl"):
        enum[:] = [item for item in enum if item.tag != "enumerator" or item.get("name") in known]
    structs = {struct.get("name"): struct for struct in old.iter("class-decl") if len(struct)}
    for struct in new.iter("class-decl"):
        before = structs.get(struct.get("name"))
        if before is None:
            continue
        if field_name(before[0]) == "size" and len(struct) > len(before):
            struct.set("size-in-bits", struct[len(before)].attrib["layout-offset-in-bits"])
            del struct[len(before) :]
        for now, then in zip(struct, before):
            if field_name(then) == "reserved":  # its place, and so its size, is still compared
                now[:] = copy.deepcopy(then[:])


def breaks(baseline: str, header: str, compiler: str = CC) -> str:
    """What a host of the baseline would miss in the header; empty if nothing."""
    try:
        new = ElementTree.fromstring(describe(header, compiler))
    except HeaderError as error:
        return str(error)
    old = ElementTree.fromstring(baseline)
    # abidiff overlooks a lost or changed enumerator if another has its value.
    if lost := constants(old).items() - constants(new).items():
        return "no longer true: " + ", ".join(f"{name} = {value}" for name, value in sorted(lost))
    drop_additions(new, old)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "old.abi").write_text(baseline)
        ElementTree.ElementTree(new).write(Path(folder, "new.abi"))
        # "Harmless" to a binary, a renamed field or a lost const still breaks a host's source.
        flags = ("--no-default-suppression", "--no-added-syms", "--harmless")
        command = ["abidiff", *flags, "old.abi", "new.abi"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return "" if done.returncode == 0 else f"abidiff gives {done.returncode}:\n{done.stdout}{done.stderr}"
