"""A second reading of a PEFT adapter, which shares nothing with checkpoints/adapters.py."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwright.checkpoints import pickles, safetensors
from shardwright.checkpoints.names import bare_name
from shardwright.checkpoints.source import AdapterFiles
from shardwright.checkpoints.stored import Stored
from shardwright.system import files
from shardwright.validation.matrices import Matrix, as_stored

_ONE_EXPERT = re.compile(r"experts\.(\d+)\.(\w+)\.weight$")
# transformers names these differently in memory, where PEFT finds them, than in files.
_RENAMED = {"block_sparse_moe": "mlp", "router.layer": "router"}


class Lora:
    def __init__(self, adapter: AdapterFiles) -> None:
        self._config = files.read_json(adapter.folder / "adapter_config.json", dict[str, Any])
        self.keeps_tying = bool(self._config.get("ensure_weight_tying"))
        self.saved: dict[str, Stored] = {}
        """Tensors that replace the base's."""
        self._modules: dict[str, dict[str, Stored]] = {}  # then by the part after `lora_`
        self._full_names: dict[str, str] = {}
        reader = safetensors if adapter.weights.endswith(".safetensors") else pickles
        for key, stored in reader.read_header(adapter.folder / adapter.weights).items():
            key = re.sub(
                r"\.(default|modules_to_save)\b", "", key.removeprefix("base_model.model.")
            )
            module, is_lora, part = key.partition(".lora_")
            if not is_lora:
                self.saved[bare_name(key.replace(".base_layer", ""))] = stored
                continue
            self._modules.setdefault(_usual(module), {})[part.removesuffix(".weight")] = stored
            self._full_names[_usual(module)] = module.replace(".base_layer", "")

    def merged(self, matrix: Matrix, name: str, expert: int | None) -> Matrix:
        """`matrix` is the base's [outputs, inputs], of one expert if the tensor holds all."""
        module, _, kind = _usual(name).rpartition(".")
        parts, one_expert = self._modules.get(module, {}), _ONE_EXPERT.search(name)
        if kind == "bias" and "B.bias" in parts:
            bias = as_stored(parts["B.bias"])
            scale = self._scale(self._full_names[module], parts["A"].shape[0])
            return Matrix(
                bias.shape, lambda rows: matrix.read(rows) + scale * bias.read(rows).float()
            )
        if kind == "weight" and parts and expert is None:
            return self._linear(matrix, self._full_names[module], parts)
        if one_expert:
            is_down, is_up = (
                one_expert[2] in ("w2", "down_proj"),
                one_expert[2] in ("w3", "up_proj"),
            )
            outputs = matrix.shape[0] if is_down else 2 * matrix.shape[0]
            first = matrix.shape[0] if is_up else 0
            return self._expert(matrix, name, int(one_expert[1]), outputs, first)
        return matrix if expert is None else self._expert(matrix, name, expert, matrix.shape[0], 0)

    def _linear(self, matrix: Matrix, module: str, parts: Mapping[str, Stored]) -> Matrix:
        if "embedding_A" in parts:
            a, b = parts["embedding_B"].transposed(), parts["embedding_A"].transposed()
        else:
            a, b = parts["A"], parts["B"]
        parameters = self._config.get("target_parameters") or ()
        if any(f"{module}.weight".endswith(target) for target in parameters):
            module += ".weight"
        scale, lengths = self._scale(module, a.shape[0]), parts.get("magnitude_vector")

        def read(rows: range) -> Tensor:
            delta = as_stored(b).read(rows).float() @ as_stored(a).whole()
            total = matrix.read(rows) + scale * delta
            if lengths:
                total *= as_stored(lengths).read(rows) / total.norm(dim=1, keepdim=True)
            return total

        return Matrix(matrix.shape, read)

    def _expert(self, matrix: Matrix, name: str, expert: int, outputs: int, first: int) -> Matrix:
        """`matrix` is the rows from `first` on of an expert in a parameter that stacks them all."""
        parent = re.sub(r"\.mlp\..*", ".mlp", _usual(name))
        stack = (
            parent + ".experts" if ".mlp" in parent else name.partition("experts")[0] + "experts"
        )
        for module in (stack, f"{stack}.base_layer"):
            parts = self._modules.get(module)
            if parts and (parts["B"].shape[0], parts["A"].shape[1]) == (outputs, matrix.shape[1]):
                break
        else:
            return matrix
        is_down = re.search(r"down_proj|w2|output_linear", name)
        parameter = f"{self._full_names[module]}.{'down_proj' if is_down else 'gate_up_proj'}"
        rank = self._setting("rank_pattern", parameter, self._config["r"])
        scale, a, b = self._scale(parameter, rank), as_stored(parts["A"]), as_stored(parts["B"])

        def read(rows: range) -> Tensor:
            own_b = b.read(range(first + rows.start, first + rows.stop)).unflatten(1, (rank, -1))
            own_a = a.read(range(expert * rank, (expert + 1) * rank))
            return matrix.read(rows) + scale * torch.mm(own_b[..., expert].float(), own_a.float())

        return Matrix(matrix.shape, read)

    def _scale(self, module: str, rank: int) -> float:
        alpha: float = self._setting("alpha_pattern", module, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _setting(self, patterns: str, module: str, default: Any) -> Any:
        for pattern, value in (self._config.get(patterns) or {}).items():
            if re.search(rf"(^|\.)({pattern})$", module):
                return value
        return default


def _usual(name: str) -> str:
    for stored, in_memory in _RENAMED.items():
        name = name.replace(stored, in_memory)
    return bare_name(name)
