"""The source's tensors under their own names, as floats."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from shardwright.checkpoints import pickles, safetensors
from shardwright.checkpoints.names import bare_name
from shardwright.checkpoints.source import AdapterFiles, Source
from shardwright.checkpoints.stored import Stored
from shardwright.validation import publishers, quantized_source
from shardwright.validation.adapter import Lora
from shardwright.validation.matrices import Matrix, as_stored, joined

_MXFP4_CODES, _MXFP4_SCALES = "_blocks", "_scales"
_FP8_SCALES = "_scale_inv"
_EMBEDDING, _HEAD = re.compile(r"(embed_tokens|wte|word_embeddings)\.weight"), "lm_head.weight"


class SourceTensors:
    def __init__(
        self, source: Source, config: Mapping[str, Any], adapter: AdapterFiles | None
    ) -> None:
        """`config` is the text model's, with any `quantization_config`."""
        self._config = config
        self._quantization = config.get("quantization_config") or {}
        reader = safetensors if source.selection.format == "safetensors" else pickles
        self._copies: dict[str, list[Stored]] = defaultdict(list)  # one for each of Meta's files
        self._modules: dict[str, dict[str, Stored]] = defaultdict(dict)
        self.names: set[str] = set()
        """Without wrappers' prefixes. A quantized matrix has the name of a float one."""
        for file in source.selection.weights:
            for full_name, stored in reader.read_header(source.folder / file).items():
                name = bare_name(full_name)
                module, _, end = name.rpartition(".")
                self._copies[name].append(stored)
                self._modules[module][end] = stored
                is_matrix = end in quantized_source.VALUES
                self.names.add(f"{module}.weight" if is_matrix else name.removesuffix(_MXFP4_CODES))
        self._lora = Lora(adapter) if adapter else None
        if self._lora:
            self._replace(self._lora)

    def matrix(self, name: str, expert: int | None = None, transposed: bool = False) -> Matrix:
        """[outputs, inputs], of one expert if the tensor holds all.

        With `transposed`, the class holds it as [inputs, outputs], and so does a float file.
        """
        matrix = self._base(name, expert, transposed)
        return self._lora.merged(matrix, name, expert) if self._lora else matrix

    def _replace(self, lora: Lora) -> None:
        """PEFT changes the two sides of a tied head apart, unless it is told otherwise."""
        table = next(filter(_EMBEDDING.fullmatch, self.names), None)
        saved = {name: [stored] for name, stored in lora.saved.items() if name in self.names}
        if table and _HEAD not in self.names and not lora.keeps_tying:
            self._copies[_HEAD] = [lora.saved.get(_HEAD) or self._copies[table][0]]
            self.names.add(_HEAD)
        self._copies.update(saved)

    def _base(self, name: str, expert: int | None, transposed: bool) -> Matrix:
        module, _, end = name.rpartition(".")
        if expert is not None and name + _FP8_SCALES in self._copies:
            values, scales = (
                self._copies[name + end][0].select(0, expert) for end in ("", _FP8_SCALES)
            )
            return quantized_source.scaled({}, values, scales, self._quantization)
        if expert is not None and name + _MXFP4_CODES in self._copies:
            codes, scales = (self._copies[name + end][0] for end in (_MXFP4_CODES, _MXFP4_SCALES))
            return quantized_source.fp4(codes.select(0, expert), scales.select(0, expert))
        if end == "weight" and (
            found := quantized_source.dequantized(self._modules[module], self._quantization)
        ):
            return found
        copies = self._copies[name]
        if len(copies) > 1 and len(copies[0].shape) == 2:
            axis = publishers.meta_split_axis(name, copies[0].shape, self._config)
            return joined([as_stored(copy) for copy in copies], axis)
        stored = copies[0] if expert is None else copies[0].select(0, expert)
        return as_stored(stored.transposed() if transposed else stored)
