"""The flags with which `generate` and `serve` override an engine's defaults."""

import argparse
from typing import Any

from shardwright.runtime.load_options import KV_DTYPES

_NAMES = ("device", "max_seq_len", "max_batch_size", "kv_dtype", "dp")


def add_to(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("in place of what the engine was built with")
    group.add_argument("--device", choices=("auto", "cpu", "cuda"))
    group.add_argument("--max-seq-len", type=int, metavar="N", help="prompt plus answer")
    group.add_argument("--max-batch-size", type=int, metavar="N", help="requests that run at once")
    group.add_argument("--kv-dtype", choices=KV_DTYPES, help="of the KV cache")
    group.add_argument("--dp", type=int, metavar="N", help="replicas")


def given(options: argparse.Namespace) -> dict[str, Any]:
    """As keywords of `Engine.load`."""
    return {name: value for name in _NAMES if (value := getattr(options, name)) is not None}
