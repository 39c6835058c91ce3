"""The grouped GEMMs against every expert's product in float64, weighed by the plain router."""

from dataclasses import replace
from itertools import zip_longest

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, HALF, ROUNDING, TOLERANCE, error
from random_layers import exact_norm, exact_weight, random_experts, random_norm

from shardwright.kernels import experts, experts_gpu, footprints, launch, registry, routing_triton
from shardwright.kernels.operands import ClampedSwiglu, Routing

on_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")

FORMATS = [
    ("float", 0),
    ("int8", 0),
    ("int8 rounds", 0),
    ("int4", 64),
    ("int4 zeros", 32),
    ("int4", 8),
    ("fp8", 0),
    ("fp8-block", 64),
    ("mxfp4", 32),
    ("nvfp4", 16),
]
ROUTINGS = {
    "softmax": Routing(top_k=3),
    "not renormalized": Routing(top_k=2, renormalize=False, logit_scale=0.5),
    "sigmoid": Routing(top_k=4, scoring="sigmoid", scale=2.5),
    "groups": Routing(top_k=4, scoring="sigmoid", groups=3, top_groups=2),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exact_experts(x, shared, residual, op):
    """With the tokens whose choice is no near tie, which a rounding could turn."""
    logits = experts.router_logits(x, op)
    chosen, weights = experts.route(logits, op)
    shares = torch.zeros_like(logits).scatter_(1, chosen, weights)[:, op.own.start : op.own.stop]
    clear = torch.ones(len(x), dtype=torch.bool, device=x.device)
    for _ in range(50):
        nudged = experts.route(logits + 0.02 * torch.randn_like(logits), op)[0]
        clear &= (nudged.sort().values == chosen.sort().values).all(1)

    own = len(op.own)
    inner = exact_norm(x, op.up.norm) @ exact_weight(op.up).T
    inner = inner if op.up.bias is None else inner + op.up.bias
    gate, up = inner.unflatten(1, (2, own, -1)).unbind(1)  # [tokens, experts, width]
    if op.clamp:
        gate, up = gate.clamp(max=op.clamp.limit), up.clamp(-op.clamp.limit, op.clamp.limit)
        inner = (up + 1) * gate * torch.sigmoid(op.clamp.alpha * gate)
    else:
        inner = F.silu(gate) * up
    outputs = torch.einsum("tew,ehw->teh", inner, exact_weight(op.down).unflatten(0, (own, -1)))
    outputs = outputs if op.down.bias is None else outputs + op.down.bias.view(own, -1)
    y = (outputs * shares[..., None]).sum(1)
    if shared is not None:
        y += shared * logits[:, -1:].sigmoid() if op.shared_gate else shared
    return (y if residual is None else y + residual), clear


def check(bound, op, tokens, tolerance, extras=False):
    hidden, dtype = op.up.gemm.columns, getattr(torch, op.up.gemm.dtype)
    clear = torch.zeros(1)
    while not clear.any():
        x = torch.randn(tokens, hidden).to(DEVICE, dtype)
        shared, residual = (0.1 * torch.randn_like(x) if extras else None for _ in range(2))
        wanted, clear = exact_experts(x, shared, residual, op)
    ours = bound(x, shared, residual)
    assert ours.dtype == dtype
    assert error(ours[clear], wanted[clear]) < tolerance
    assert not launch.counters(x.device).any()


@pytest.mark.parametrize("tokens", [1, 11])
@pytest.mark.parametrize(("kind", "group"), FORMATS)
def test_each_format(kind, group, tokens):
    op = random_experts(kind, group, HALF, DEVICE, 128, 64, 3, routing=Routing(top_k=2))
    check(experts_gpu.bind(op), op, tokens, 1.5 * ROUNDING.get(kind, TOLERANCE[HALF]))


@pytest.mark.parametrize("tokens", [1, 3, 40])
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_a_rank_of_odd_widths_with_biases_a_clamp_and_a_gated_shared_expert(dtype, tokens):
    fields = {"clamp": ClampedSwiglu(1.0, 1.702), "shared_gate": True, "own": range(1, 4)}
    op = random_experts(
        "float", 0, dtype, DEVICE, 72, 20, 5, True, routing=Routing(top_k=3), **fields
    )
    norm, past_16_bits = random_norm("unit-offset", 72, dtype, DEVICE), op.router.weight * 1.001
    op = replace(op, router=replace(op.router, weight=past_16_bits, norm=norm))
    check(experts_gpu.bind(op), op, tokens, TOLERANCE[dtype], extras=True)


def routed_only(routing, count=18, **fields):
    return random_experts(
        "float", 0, torch.float32, DEVICE, 48, 2, count, routing=routing, **fields
    )


def pairs_in_tiles(tiles):
    """Each pair's expert."""
    order = range(tiles.pairs) if tiles.order is None else tiles.order.flatten().tolist()
    found = [
        (pair, expert)
        for expert, first, count in tiles.table.tolist()
        for pair in order[first : first + count]
    ]
    assert len(dict(found)) == len(found)
    return dict(found)


@pytest.mark.parametrize("tokens", [1, 2, 30])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_router_chooses_and_weighs_as_the_plain_one(routing, tokens):
    correction, factors = torch.rand(2, 18, device=DEVICE)
    op = routed_only(ROUTINGS[routing], own=range(4, 15), expert_scale=factors)
    if op.routing.scoring == "sigmoid":
        op = replace(op, correction=correction - 1)  # so that the keys are negative too
    x = torch.randn(tokens, 48, device=DEVICE)
    chosen, weights = experts.route(experts.router_logits(x, op), op)
    routes = routing_triton.bind(op)(x, tile_tokens=4)
    own = {pair: n - 4 for pair, n in enumerate(chosen.flatten().tolist()) if n in op.own}
    assert pairs_in_tiles(routes.tiles) == own
    assert routes.tiles.table[:, 2].max() <= 4
    torch.testing.assert_close(routes.weights, weights * ((chosen >= 4) & (chosen < 15)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [0.0, torch.nan])
@pytest.mark.parametrize("routing", ["softmax", "groups"])
def test_ties_and_nans_still_give_each_token_different_experts(routing, value):
    op, top_k = routed_only(ROUTINGS[routing]), ROUTINGS[routing].top_k
    routes = routing_triton.bind(op)(torch.full((9, 48), value, device=DEVICE), tile_tokens=8)
    found = pairs_in_tiles(routes.tiles)
    assert len({(pair // top_k, expert) for pair, expert in found.items()}) == 9 * top_k


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_every_format_has_a_grouped_kernel(capability):
    for kind, group in FORMATS:
        for dtype in TOLERANCE:
            op = random_experts(kind, group, dtype, "cpu", 64, 64, 2, routing=Routing(top_k=1))
            for tokens in experts_gpu.EXPERT_TILES:
                found = registry.linear_kernels(op.stacks[0].gemm, capability, tokens)
                assert all(kernel.grouped for kernel in found)


@on_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("kind", "group"), [*FORMATS, ("int4", 128), ("fp8-block", 128)])
def test_every_config_on_a_gpu(kind, group, dtype):
    hidden, width = (640, 384) if group == 128 else (704, 320)
    fields = {"routing": Routing(top_k=4), "own": range(2, 12)}
    op = random_experts(kind, group, dtype, DEVICE, hidden, width, 16, bias=True, **fields)
    tolerance = 1.5 * ROUNDING.get(kind, TOLERANCE[dtype])
    for tokens in (1, 5, 30, 60, 120, 700):
        bucket = experts_gpu.tile_bucket(op, tokens)
        ups, downs = (experts_gpu.configs(op, stack, bucket) for stack in op.stacks)
        for up, down in zip_longest(ups, downs):
            bound = experts_gpu.bind(op, {bucket: (up or ups[0], down or downs[0])})
            check(bound, op, tokens, tolerance, extras=True)


@on_gpu
@pytest.mark.parametrize(("kind", "group"), [("float", 0), ("fp8", 0), ("mxfp4", 32)])
@pytest.mark.parametrize("tokens", [1, 6, 200])
def test_a_graph_routes_anew_at_each_replay_within_the_planned_memory(kind, group, tokens):
    op = random_experts(kind, group, HALF, DEVICE, 1024, 256, 64, routing=Routing(top_k=6))
    bound, x = experts_gpu.bind(op), torch.randn(tokens, 1024).to(DEVICE, HALF)

    def layers():
        """One after another, so that each starts while the last is still running."""
        y = x
        for _ in range(4):
            y = bound(y, None, y)
        return y

    layers()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    bound(x, None, x)
    rounding = 16 * 512
    peak = torch.cuda.max_memory_allocated() - before
    assert peak <= footprints.grouped_bytes(op, tokens) + rounding
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = layers()
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, layers())
