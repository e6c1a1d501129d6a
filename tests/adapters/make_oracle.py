"""Rewrites oracle/ from PEFT: in tests/, run `python -m adapters.make_oracle [NAME...]`.

NAME.json has the config and the tensors' shapes as PEFT saves them. NAME.logits is as in models/oracle/, from
the tiny model under the same folder that the tests load.
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from adapters.cases import CASE_BY_NAME, ORACLE, SUM, Case, write_adapter
from models.checkpoints import write_checkpoint
from models.make_oracle import model_class
from models.variants import EMBEDDERS
from safetensors.torch import load_file


def base_model(case: Case, scratch: Path) -> Any:
    checkpoint = write_checkpoint(scratch / case.model, case.variant)
    return model_class(case.variant).from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager"
    )


def store_layout(case: Case, scratch: Path) -> None:
    saved = scratch / "saved"
    peft.get_peft_model(base_model(case, scratch), peft.LoraConfig(**case.settings)).save_pretrained(saved)
    config = json.loads((saved / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = case.model
    config["alpha_pattern"] = case.settings.get("alpha_pattern", {})  # saving sorts it, and its order counts
    if isinstance(config["target_modules"], list):
        config["target_modules"].sort()
    tensors = load_file(saved / "adapter_model.safetensors")
    shapes = ",\n".join(f"  {json.dumps(name)}: {list(tensors[name].shape)}" for name in sorted(tensors))
    text = f'{{"config": {json.dumps(config)},\n "shapes": {{\n{shapes}}}}}\n'
    (ORACLE / f"{case.name}.json").write_text(text)


def store_logits(name: str, scales: dict[str, float], scratch: Path) -> None:
    first, *others = (CASE_BY_NAME[other] for other in scales)
    variant = first.variant
    model = peft.PeftModel.from_pretrained(
        base_model(first, scratch), write_adapter(scratch / "first", first), first.name
    )
    for case in others:
        model.load_adapter(write_adapter(scratch / "other", case), case.name)
    model.base_model.set_adapter(list(scales))
    for module in model.modules():
        for adapter, scale in scales.items():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.set_scale(adapter, scale)
    with torch.no_grad():
        result = model.eval()(input_ids=torch.tensor([variant.tokens]))
    output = (result.last_hidden_state if variant in EMBEDDERS else result.logits)[0, variant.positions]
    (ORACLE / f"{name}.logits").write_bytes(output.numpy().astype("<f4").tobytes())


def main(names: list[str]) -> None:
    for name in names or [*CASE_BY_NAME, "sum"]:
        with tempfile.TemporaryDirectory() as scratch:
            if name != "sum":
                store_layout(CASE_BY_NAME[name], Path(scratch))
            store_logits(name, SUM if name == "sum" else {name: 1}, Path(scratch))


if __name__ == "__main__":
    with torch.compiler.set_stance("force_eager"):
        main(sys.argv[1:])
