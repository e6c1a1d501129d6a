#!/usr/bin/env python3
"""generate.c without a compiler: generate.py MODEL.gguf PROMPT

It loads the installed libinfer. For one outside the loader's path, set LD_LIBRARY_PATH.
"""

from __future__ import annotations

import ctypes
import os
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_size_t, c_uint32, c_void_p


class Error(ctypes.Structure):
    _fields_ = (("status", c_int32), ("message", ctypes.c_char * 508))


class Request(ctypes.Structure):
    """The start of infer_request. `size` tells the library where it ends; the rest takes its defaults."""

    _fields_ = (
        ("size", c_size_t),
        ("tokens", c_void_p),
        ("n_tokens", c_size_t),
        ("sampling", c_void_p),
        ("stops", c_void_p),
        ("n_stops", c_size_t),
        ("user", c_void_p),
        ("flags", c_uint32),
        ("max_tokens", c_int32),
    )


TextCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)


def load_library() -> ctypes.CDLL:
    library = ctypes.CDLL("libinfer.so.1")
    library.infer_model_load.argtypes = (POINTER(c_void_p), c_char_p, c_void_p, POINTER(Error))
    library.infer_generate.argtypes = (
        c_void_p,
        c_char_p,
        c_size_t,
        POINTER(Request),
        TextCallback,
        POINTER(Error),
    )
    library.infer_model_free.argtypes = (c_void_p,)
    library.infer_model_free.restype = None
    return library


def print_text(_user: int | None, text: int, length: int) -> int:
    try:
        sys.stdout.buffer.write(ctypes.string_at(text, length))
        sys.stdout.buffer.flush()
    except (OSError, KeyboardInterrupt):  # an exception cannot pass through C, but nonzero stops the reply
        return 1
    return 0


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(f"usage: {sys.argv[0]} MODEL.gguf PROMPT")
    path, prompt = map(os.fsencode, sys.argv[1:])
    library, model, error = load_library(), c_void_p(), Error()
    settings = Request(size=ctypes.sizeof(Request), max_tokens=256)
    status = library.infer_model_load(byref(model), path, None, error)
    if status == 0:
        status = library.infer_generate(model, prompt, len(prompt), settings, TextCallback(print_text), error)
    library.infer_model_free(model)
    if status != 0:
        sys.exit(error.message.decode(errors="replace"))
    print()


if __name__ == "__main__":
    main()
