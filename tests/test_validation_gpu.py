"""validate on a GPU runs every CUDA graph, and so the kernels that only batches take."""

import faults
import pytest
import tiny
import torch

from shardwright.kernels.capture_sizes import graph_sizes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Naming an absent card leaves the compiling to the first load, which the later ones then share.
WORDS = ("gpu=t4", "device=cuda", "until=validate", "force=validate", "limits.max_batch_size=64")


def test_a_fault_in_the_batched_matmul_alone_is_caught(shop, monkeypatch):
    from shardwright.kernels import linear_gpu

    sizes = {"hidden_size": 384, "intermediate_size": 512}
    tiny.save("llama", shop.folder / "model", dtype=torch.bfloat16, **sizes)
    words = (*WORDS, "quantize=int4", "limits.max_batch_tokens=1024")
    metrics = shop.build(*words).metrics("validate")
    print({key: metrics[key] for key in ("closest", "closest_share", "decode_steps")})
    graphs = graph_sizes(64)
    ran = {min(g for g in graphs if g >= step) for step in metrics["decode_steps"] if step <= 64}
    assert ran == set(graphs)
    # Only the graph of 64 runs the second, as no probe's prefill has so many tokens.
    for tokens in (range(2, 257), [64]):
        with monkeypatch.context() as patch:
            faults.in_matmul(linear_gpu, tokens)(patch)
            print(message := shop.refusal(*words, "output=wrong"))
        assert "In layer 0 on rank 0, the output projection" in message
    assert "in decoding in a step of 6" in message
