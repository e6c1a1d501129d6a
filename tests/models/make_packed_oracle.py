"""Rewrites oracle/packed.json: in tests/, run `python -m models.make_packed_oracle SOURCES`.

SOURCES holds the folders auto_gptq (0.7.1), awq (AutoAWQ 0.2.7) and gptqmodel (7.7.0) of those packages. They
need not be installed, which takes a GPU: only the definitions that pack and unpack are run. For each case the
file has a hash of the tensors that the library packs, and one of the weights that it reads back from them.
"""

from __future__ import annotations

import ast
import math
import sys
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import torch
import transformers
from models.checkpoints import ORACLE, write_json
from models.packed import CASES, Case, Matrix, Stored, Tensors, digest, is_transposed, matrices
from transformers.pytorch_utils import Conv1D

Packed = tuple[dict[str, torch.Tensor], torch.Tensor]  # and the weights, [col][row]


def definitions(path: Path, *names: str, **context: Any) -> dict[str, Any]:
    """Runs those of a file's classes, functions, methods and constants that are named."""
    scope = {"math": math, "np": np, "torch": torch, "nn": torch.nn, "transformers": transformers, **context}
    for node in ast.walk(ast.parse(path.read_text())):
        named = node.targets[0] if isinstance(node, ast.Assign) else node
        if isinstance(node, ast.stmt) and getattr(named, "name", getattr(named, "id", "")) in names:
            exec(f"from __future__ import annotations\n{ast.unparse(node)}", scope)
    return scope


def grids(matrix: Matrix) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and zero points, [group][row]."""
    return torch.tensor(matrix.scales), torch.tensor([list(line) for line in matrix.zeros]).float()


def by_autogptq(sources: Path, case: Case, layer: Any, matrix: Matrix) -> Packed:
    absent = dict.fromkeys(("autogptq_cuda_64", "autogptq_cuda_256", "_autogptq_cuda_available"))
    scope = definitions(sources / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py", "QuantLinear", **absent)
    n_cols = len(matrix.groups)
    module = scope["QuantLinear"](case.bits, case.group_size, n_cols, len(matrix.codes), False)
    scales, zeros = grids(matrix)
    module.pack(layer, scales.T, zeros.T, torch.tensor(matrix.groups, dtype=torch.int32))
    parts = {"qweight": module.qweight, "qzeros": module.qzeros, "g_idx": module.g_idx}
    return {**parts, "scales": module.scales.half()}, module(torch.eye(n_cols))


def by_gptqmodel(sources: Path, case: Case, layer: Any, matrix: Matrix) -> Packed:
    methods = ("pack_original", "dequantize_weight", "_dequantize_from_codes")
    context = {"t": torch, "THREADPOOLCTL": MagicMock(), "_ConvNd": torch.nn.Conv2d}
    scope = definitions(
        sources / "gptqmodel/nn_modules/qlinear/__init__.py",
        *methods,
        **context,
        _torch_right_shift=torch.bitwise_right_shift,
    )
    shifts = torch.arange(0, 32, case.bits, dtype=torch.int32).unsqueeze(0)
    fields = {"bits": case.bits, "maxq": 2**case.bits - 1, "pack_factor": 32 // case.bits, "planar": False}
    types = {"pack_dtype": torch.int32, "pack_np_dtype": np.int32, "pack_np_math_dtype": np.uint32}
    unpacking = {"wf_unsqueeze_zero": shifts.unsqueeze(0), "wf_unsqueeze_neg_one": shifts.unsqueeze(-1)}
    members = {name: scope[name] for name in methods} | fields | types | unpacking
    members |= {"pack_dtype_bits": 32, "dequant_dtype": torch.int16, "in_features": len(matrix.groups)}
    members |= {"_init_wf_unsqueeze_buffers": MagicMock(), "qzero_format": MagicMock()}
    module = type("Linear", (torch.nn.Module,), members)()
    scales, zeros = grids(matrix)
    module.pack_original(layer, scales.T, zeros.T, torch.tensor(matrix.groups, dtype=torch.int32))

    to_v1, to_v2 = "convert_gptq_v2_to_v1_format_module", "convert_gptq_v1_to_v2_format_module"
    scope = definitions(
        sources / "gptqmodel/utils/model.py", to_v1, to_v2, BaseQuantLinear=torch.nn.Module, log=MagicMock()
    )
    if case.writer == "gptqmodel":
        scope[to_v1](module, module)
    parts = {name: tensor.clone() for name, tensor in module.named_buffers()}
    if case.writer == "gptqmodel":
        scope[to_v2](module, case.bits, torch.int32)
    module.scales = module.scales.float()
    return parts, module.dequantize_weight()


def by_autoawq(sources: Path, case: Case, layer: Any, matrix: Matrix) -> Packed:
    scope = definitions(
        sources / "awq/modules/linear/gemm.py", "WQLinear_GEMM", get_best_device=lambda: "cpu"
    )
    scales, zeros = grids(matrix)
    module = scope["WQLinear_GEMM"].from_linear(layer, 4, case.group_size, scales=scales, zeros=zeros)
    names = ("AWQ_REVERSE_ORDER", "unpack_awq", "reverse_awq_order", "dequantize_gemm")
    dequantize = definitions(sources / "awq/utils/packing_utils.py", *names)["dequantize_gemm"]
    weights = dequantize(module.qweight, module.qzeros, module.scales.float(), 4, case.group_size)
    return dict(module.named_buffers()), weights


def stored(tensor: torch.Tensor) -> Stored:
    dtype = {torch.int32: "I32", torch.float16: "F16", torch.float32: "F32"}[tensor.dtype]
    return Stored(dtype, list(tensor.shape), tensor.contiguous().numpy().tobytes())


def digests(sources: Path, case: Case) -> dict[str, str]:
    library = {"autogptq": by_autogptq, "autoawq": by_autoawq}.get(case.writer, by_gptqmodel)
    packed: Tensors = {}
    unpacked: Tensors = {}
    for name, matrix in matrices(case).items():
        weights = torch.tensor(matrix.weights())
        layer = Conv1D(*weights.shape) if is_transposed(name) else torch.nn.Linear(*weights.shape[::-1])
        layer.weight.data, layer.bias = weights.T if is_transposed(name) else weights, None
        parts, read_back = library(sources, case, layer, matrix)
        packed |= {f"{name}.{part}": stored(tensor) for part, tensor in parts.items()}
        unpacked[f"{name}.weight"] = stored(read_back if is_transposed(name) else read_back.T)
    return {"packed": digest(packed), "floats": digest(unpacked)}


if __name__ == "__main__":
    write_json(
        ORACLE / "packed.json", {name: digests(Path(sys.argv[1]), case) for name, case in CASES.items()}
    )
