"""Compile each kernel for an H100, with no GPU. The interpreter accepts code that fails here."""

import contextlib

import test_attention_kernels as attention_cases
import test_linear_kernels as cases
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from shardwright.kernels import launch
from shardwright.kernels.suite import triton_kernels

compiled, run = set(), JITFunction.run


def compile_only(self, *arguments, warmup, **options):
    compiled.add(run(self, *arguments, warmup=True, **options).name)


class Hopper:
    def __getattr__(self, name):
        return lambda *_: GPUTarget("cuda", 90, 32) if name == "get_current_target" else 0


driver.set_active(Hopper())
JITFunction.run = compile_only
launch.capability = lambda: (9, 0)
torch._scaled_mm = lambda x, weight, *_, out_dtype, **__: x.to(out_dtype) @ weight.to(out_dtype)
for kind, group in [("int8 rounds", 0), ("int4 zeros", 128), ("fp8", 0)]:
    layer = cases.random_layer(kind, group, torch.bfloat16, "cpu", **cases.FORMS["gated"])
    for tokens in (1, 5, 300):
        triton_kernels().bind(layer)(torch.ones(tokens, 384, dtype=torch.bfloat16), None)
for size, extras in [(128, "fp8 window"), (256, "softcap norms offset")]:
    with contextlib.suppress(AssertionError):  # nothing runs, so the results are not right
        attention_cases.test_attention([(1, 0), (70, 0)], torch.bfloat16, 8, 2, size, extras)
with contextlib.suppress(AssertionError):
    attention_cases.test_sampling_draws_the_same_tokens(torch.bfloat16)
print(*sorted(compiled))
