"""Running the tiny models under the tiny adapters."""

from __future__ import annotations

from pathlib import Path

from adapters.cases import ORACLE, Case
from cli.tiny import InferTest, tiny_model
from models.logits import Rows, read_rows
from models.variants import DOCUMENT, EMBEDDERS, QUERY

from support.programs import Argument


def folder_of(case: Case) -> Path:
    return file_of(case).with_suffix("")


def file_of(case: Case) -> Path:
    return tiny_model(f"adapters/{case.name}")


def oracle(case: Case, name: str | None = None) -> Rows:
    return read_rows(ORACLE / f"{name or case.name}.logits", len(case.variant.positions))


class AdapterTest(InferTest):
    def outputs(self, case: Case, *flags: Argument, model: Path | None = None) -> Rows:
        """Those that the oracle has. The flags name any adapters."""
        variant, model = case.variant, model or tiny_model(case.model)
        if variant in EMBEDDERS:
            states = ("--embd-normalize", "-1", "--pooling", "none", "-p", f"{QUERY} {DOCUMENT}")
            rows = self.json("embed", "-m", model, *states, *flags)
        else:
            rows = self.logits(variant.tokens, "-c", variant.context, *flags, model=model)
        return [rows[position] for position in variant.positions]
