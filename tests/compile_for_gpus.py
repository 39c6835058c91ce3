"""Compile each kernel for an H100, and the largest tiles for smaller cards, with no GPU.

The interpreter accepts code that fails here, and knows no limit on shared memory.
"""

import contextlib
import sys

import test_attention_kernels as attention_cases
import test_linear_kernels as cases
import test_mixer_kernels as mixer_cases
import torch
from random_layers import random_experts
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from shardwright.kernels import launch, registry
from shardwright.kernels.operands import ClampedSwiglu, Routing
from shardwright.kernels.suite import triton_kernels

compiled, run = set(), JITFunction.run


def compile_only(self, *arguments, warmup, **options):
    kernel = run(self, *arguments, warmup=True, **options)
    if kernel.metadata.shared > registry.shared_memory_bytes(launch.capability()):
        sys.exit(f"{kernel.name} needs {kernel.metadata.shared} bytes on {launch.capability()}")
    compiled.add(kernel.name)


def pretend(capability):
    class Driver:
        def __getattr__(self, name):
            target = GPUTarget("cuda", capability, 32)
            return lambda *_: target if name == "get_current_target" else capability

    driver.set_active(Driver())
    launch.capability = lambda: divmod(capability, 10)
    launch.pdl_options.cache_clear()


def compile_linear(kind, group, dtype, *token_counts):
    layer = cases.random_layer(kind, group, dtype, "cpu", columns=2048, **cases.FORMS["gated"])
    for tokens in token_counts:
        triton_kernels().bind(layer)(torch.ones(tokens, 2048, dtype=dtype), None)


def compile_experts(kind, group, dtype, *token_counts, **fields):
    op = random_experts(kind, group, dtype, "cpu", 320, 256, 8, routing=Routing(top_k=2), **fields)
    for tokens in token_counts:
        x = torch.ones(tokens, 320, dtype=dtype)
        triton_kernels().bind_experts(op)(x, None, x)


JITFunction.run = compile_only
torch._scaled_mm = lambda x, weight, *_, out_dtype, **__: x.to(out_dtype) @ weight.to(out_dtype)
pretend(75)
compile_linear("int8 rounds", 0, torch.float16, 16)
compile_experts("int4", 64, torch.float16, 64)
pretend(86)
compile_experts("float", 0, torch.bfloat16, 256)
compile_linear("int4", 128, torch.bfloat16, 128)
compile_linear("fp8", 0, torch.bfloat16, 1, 128)
pretend(90)
compile_experts("mxfp4", 32, torch.bfloat16, 1, 256, bias=True, clamp=ClampedSwiglu(7, 1.702))
compile_experts("fp8-block", 64, torch.bfloat16, 64)
compile_linear("int4 zeros", 128, torch.bfloat16, 1, 5, 500, 600)
compile_linear("int8 rounds", 0, torch.bfloat16, 5, 40)
compile_linear("int8", 0, torch.float16, 40)
spans = [(1, 0), (70, 0)]
triton_kernels().delta_rule(*mixer_cases.delta_rule_case(spans, torch.bfloat16, 16, 48, 128, 128))
latent = mixer_cases.latent_case([*spans, (1024, 0)], torch.bfloat16, 16, 128, 64, 512, pages=16)
triton_kernels().attend_latent(*latent)
for size, extras in [
    (512, "norms shared-v gate sinks"),
    (128, "fp8 window"),
    (256, "softcap norms offset"),
]:
    with contextlib.suppress(AssertionError):  # nothing runs, so the results are not right
        attention_cases.test_attention(spans, torch.bfloat16, 8, 2, size, extras)
with contextlib.suppress(AssertionError):
    attention_cases.test_sampling_draws_the_same_tokens(torch.bfloat16)
print(*sorted(compiled))
