"""Microseconds for wide attention heads under other tilings and limits on split-K.

python benchmarks/mixer_tilings.py

kernels/attention_triton.py's choices for heads of 256 and 512 features come from this.
"""

import torch
import triton
from mixers import MIXERS, decode, prefill

from shardwright.kernels import attention_triton
from shardwright.kernels.attention_triton import Tiling

DECODES = [Tiling(16, 32, 4, 3), Tiling(16, 64, 8, 3), Tiling(16, 32, 8, 5)]
PREFILLS = [Tiling(64, 32, 8, 4), Tiling(64, 64, 8, 2), Tiling(32, 64, 8, 2)]


def main():
    torch.set_default_device("cuda")
    wide = {name: MIXERS[name] for name in ("DeepSeek V3 at tp=8", "Gemma 4 31B, full")}
    for name in (*wide, "Qwen3.5-27B, attention"):
        for splits in (8, 16, 32, 64):
            attention_triton._MAX_SPLITS = splits
            times = [decode(MIXERS[name], 1, context) for context in (1024, 4096, 32768)]
            print(f"{name}, {splits} splits, one decode after 1K, 4K and 32K:", *times, flush=True)
    for name, mixer in wide.items():
        for pair in zip(DECODES, PREFILLS, strict=True):
            attention_triton._tilings = lambda *_, pair=pair: pair
            for tiling, measure, sizes in zip(
                pair, (decode, prefill), ((64, 4096), (4096, 0)), strict=True
            ):
                try:
                    result = measure(mixer, *sizes)
                except triton.OutOfResources:
                    result = "does not fit"
                print(f"{name}, {measure.__name__}, {tiling}: {result}", flush=True)


if __name__ == "__main__":
    main()
