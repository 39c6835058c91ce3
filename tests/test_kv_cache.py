"""The KV cache by kind: its size, its allocators under the scheduler, and rope that changes."""

import random
from collections import deque
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from shardwright import Request
from shardwright.engines.manifest import Limits
from shardwright.kernels.operands import PAGE
from shardwright.models.caches import KVCacheSpec
from shardwright.models.rope import Rope
from shardwright.runtime import cache_config, cache_manager
from shardwright.runtime.cache_config import CacheConfig
from shardwright.runtime.cache_manager import KVCacheManager
from shardwright.runtime.kv_cache import KVCache
from shardwright.runtime.request import SamplingParams
from shardwright.runtime.rope_schedule import RopeSchedule
from shardwright.runtime.scheduler import Scheduler
from shardwright.runtime.sequence import Sequence, TokenOptions
from shardwright.runtime.step import FROM_DEVICE

GREEDY = {"temperature": 0, "ignore_eos": True}
GEMMA_3_27B = [KVCacheSpec(16, 128, 1024 if (n + 1) % 6 else 0) for n in range(62)]
TOKEN_BYTES = 62 * 2 * 16 * 128 * 2  # in bfloat16, if every layer kept every token


def one_rank(layers, limits, dtype="bfloat16"):
    caches = dict(enumerate(layers))
    groups = cache_config.choose_groups([caches], limits.max_seq_len)
    return CacheConfig(groups, limits, dtype), SimpleNamespace(
        kv_caches=lambda: caches, states=dict
    )


def allocated_bytes(cache):
    first = cache.layers[0]
    return sum(t.untyped_storage().nbytes() for t in (first.kv, first.scales) if t is not None)


def test_gemma_3_27b_needs_under_a_quarter_and_short_requests_waste_little():
    config, layout = one_rank(GEMMA_3_27B, Limits(256, 131072, 8192))
    cache = KVCache(config, layout, torch.device("meta"))
    cache.allocate(config.min_pages)
    assert allocated_bytes(cache) == config.min_pages * config.page_bytes(layout)
    assert allocated_bytes(cache) < 131072 * TOKEN_BYTES / 4

    scheduler = Scheduler(KVCacheManager(config, config.min_pages), RopeSchedule([], 131072), pp=1)
    long = Sequence(SamplingParams(), list(range(131071)), 131071, 131072)
    scheduler.waiting.append(long)
    for _ in range(16):
        assert scheduler.schedule()
    assert long.num_in_flight == 1
    scheduler.remove(long)

    scheduler.waiting += [Sequence(SamplingParams(), [n] * 1024, 1024, 1025) for n in range(40)]
    while scheduler.schedule():
        pass
    assert len(scheduler.running) * 1024 * TOKEN_BYTES > 0.85 * allocated_bytes(cache)


def test_a_long_prompt_touches_little_of_a_large_cache_on_the_host():
    config, layout = one_rank(GEMMA_3_27B, Limits(256, 131072, 8192))
    cache = KVCacheManager(config, 4096, on_host=True)
    scheduler, touched = Scheduler(cache, RopeSchedule([], 131072), pp=1), set()
    scheduler.waiting.append(Sequence(SamplingParams(), list(range(131071)), 131071, 131072))
    while step := scheduler.schedule():
        touched.update(np.unique(step.output.tokens[3:]).tolist())
    resident = len(touched) / len(config.groups) * config.page_bytes(layout)
    assert 131072 * TOKEN_BYTES / 6 < resident < 131072 * TOKEN_BYTES / 4


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
@pytest.mark.parametrize("full_head", [16, 48])
def test_layers_overlap_only_in_blocks_of_different_groups(kv_dtype, full_head):
    layers = [KVCacheSpec(2, 16, 70), KVCacheSpec(1, full_head), KVCacheSpec(3, 16, 70)] * 2
    dtype = "int8" if kv_dtype == "int8" else "float32"
    config, layout = one_rank(layers, Limits(2, 512, 64, kv_dtype), dtype)
    cache = KVCache(config, layout, torch.device("cpu"))
    cache.allocate(3)
    assert allocated_bytes(cache) == 3 * config.page_bytes(layout)
    written = []
    for layer in cache.layers.values():
        for view in (layer.kv, layer.scales)[: 2 if config.quantized else 1]:
            own = view[:, :, layer.group :: len(config.groups)]
            written.append((own, own.copy_(torch.randint(100, own.shape)).clone()))
    assert all(torch.equal(*pair) for pair in written)


class FakeDevice:
    """Stores in each slot what its KV or state would depend on, and checks what a query reads."""

    def __init__(self, config):
        self.windows = [getattr(kind, "window", 0) for kind in config.groups]
        self.slots, self.tables, self.frequencies = {}, {}, {}
        self.recurrent, self.states, self.state_slots = config.pages_per_state > 0, {}, {}

    def run(self, step, owners):
        for source, destination in step.state_copies:
            self.states[destination] = self.states[source]
        for new in step.new_requests:
            self.state_slots[new.req_index] = new.state_slot
            self.tables[new.req_index] = [dict(enumerate(blocks)) for blocks in new.cached_blocks]
            self.frequencies[new.req_index] = new.frequencies
        rows = step.tokens.T.tolist()
        for token, position, req_index, *blocks in rows:
            assert token in (FROM_DEVICE, owners[req_index].text[position])
            for group, block in enumerate(blocks):
                assert block >= len(blocks)
                self.tables[req_index][group][position // PAGE] = block
                self.slots[block, position % PAGE] = self.content(
                    owners, req_index, group, position
                )
        for row, length in zip(step.lengths.cumsum() - step.lengths, step.lengths, strict=True):
            _, start, req_index, *_ = rows[row]
            if self.recurrent:
                slot = self.state_slots[req_index]
                assert slot > 0
                assert not start or self.states[slot] == self.content(
                    owners, req_index, 0, start - 1
                )
                self.states[slot] = self.content(owners, req_index, 0, start + length - 1)
            for group, window in enumerate(self.windows):
                first = max(start + 1 - window, 0) if window else 0
                for position in {*range(first, start + length, 23), start + length - 1}:
                    slot = self.tables[req_index][group][position // PAGE], position % PAGE
                    assert self.slots[slot] == self.content(owners, req_index, group, position)

    def content(self, owners, req_index, group, position):
        return group, owners[req_index].prefixes[position], self.frequencies[req_index]


def random_request(draw, longest):
    """Its text is settled in advance, and begins like others' do."""
    shared = draw.choice([0, 130, 400])
    text = [n % 7 if n < shared else draw.randrange(7) for n in range(draw.randint(2, longest))]
    prefixes = [0]
    for token in text:
        prefixes.append(hash((prefixes[-1], token)))
    prompt = draw.randint(max(len(text) - 150, 1), len(text) - 1)
    options = draw.choice([None, None, TokenOptions(prompt_logprobs=True)])
    sequence = Sequence(SamplingParams(), text[:prompt], prompt, len(text), options)
    return sequence, SimpleNamespace(text=text, prefixes=prefixes[1:], scored=[])


@pytest.mark.parametrize("seed", range(60))
def test_every_query_reads_its_own_keys_and_no_block_is_lost(seed, monkeypatch):
    """Under chunking, preemption, aborts, prefix hits, steps in flight and rope that changes."""
    monkeypatch.setattr(cache_manager, "_HOST_EXPIRED_PAGES", 1)
    draw = random.Random(seed)
    windows = draw.choice([[0], [100], [0, 1], [0, 64, 64], [65, 0, 200, 65]])
    limits = Limits(4, 600, draw.choice([4, 50, 128, 1000]))
    config, _ = one_rank([KVCacheSpec(1, 8, window) for window in windows], limits)
    if seed >= 40:
        config = replace(config, pages_per_state=draw.choice([0.5, 20]))
    pages = draw.choice([4, config.min_pages, config.min_pages + 6, config.max_pages])
    longest, (pp, depth) = config.longest_sequence(pages), draw.choice([(1, 1), (1, 2), (3, 3)])
    rope = Rope(
        dim=4,
        rope_theta=100,
        original_max_position_embeddings=300,
        rope_type=draw.choice(["default", "dynamic"]),
        factor=4,
    )
    scheduler = Scheduler(
        KVCacheManager(config, pages, on_host=seed % 2 == 0), RopeSchedule([rope], longest), pp
    )
    requests = dict(random_request(draw, longest) for _ in range(8))
    arriving, in_flight, aborted, device = deque(requests), deque(), set(), FakeDevice(config)
    idle_rounds = 0
    while arriving or len(scheduler) or in_flight:
        if arriving and (not len(scheduler) or draw.random() < 0.1):
            scheduler.waiting.append(arriving.popleft())
        while len(in_flight) < depth and (step := scheduler.schedule()):
            assert len(step.output.tokens[0]) <= limits.max_batch_tokens
            device.run(step.output, {one.req_index: requests[one] for one in scheduler.running})
            in_flight.append(step)
            if asked := step.output.logits_request:
                rows = zip(
                    step.output.tokens[1, asked.prompt_rows], asked.prompt_targets, strict=True
                )
                for sequence, count in step.scored:
                    requests[sequence].scored += islice(rows, count)
            for sequence in scheduler.running:
                for kind, blocks in zip(config.groups, sequence.blocks, strict=True):
                    assert np.count_nonzero(blocks) <= kind.max_blocks(600, 1)
        idle_rounds = 0 if in_flight else idle_rounds + 1
        assert idle_rounds < 3
        for sequence in in_flight.popleft().sampled if in_flight else []:
            sequence.num_in_flight -= 1
            sequence.tokens.append(requests[sequence].text[len(sequence.tokens)])
            if draw.random() < 0.002:
                aborted.add(sequence)
            if sequence in aborted or len(sequence.tokens) == sequence.final_length:
                scheduler.remove(sequence)
    for sequence in requests.keys() - aborted:
        text = requests[sequence].text
        scored = text[1 : sequence.prompt_length] if sequence.options else []
        assert (sequence.tokens, requests[sequence].scored) == (text, list(enumerate(scored)))
    assert scheduler.cache.free_pages == pages - 1
    if scheduler.cache.states:
        assert scheduler.cache.states.num_free == config.state_slots(pages) - 1


def next_logprobs(model, tokens):
    with torch.inference_mode():
        model(torch.tensor([[0]]))  # dynamic rope keeps its longest length until a short call
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


@pytest.mark.parametrize("layout", ["parallel.tp=1", "parallel.pp=2"])
def test_sliding_and_full_layers_in_a_cache_smaller_than_the_sequence(shop, layout):
    model = tiny.save("qwen2", shop.folder / "model", num_hidden_layers=6, max_window_layers=1)
    prompt = np.random.default_rng(0).integers(tiny.VOCAB, size=450).tolist()
    with shop.engine(layout, "limits.max_batch_tokens=48", cache_pages=6) as engine:
        answers = engine.generate([prompt, prompt[:330], prompt[:60]], max_tokens=12, **GREEDY)
        for length, answer in zip((450, 330, 60), answers, strict=True):
            best = next_logprobs(model, prompt[:length] + answer.token_ids)[length - 1 : -1].max(-1)
            assert answer.token_ids == best.indices.tolist()
            assert answer.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
        assert engine.free_pages == 5


def test_a_prefix_is_reused_with_only_its_window():
    config, _ = one_rank([KVCacheSpec(1, 8), KVCacheSpec(1, 8, 100)], Limits(2, 1024, 1024))
    scheduler = Scheduler(KVCacheManager(config, 40, on_host=True), RopeSchedule([], 1024), pp=1)
    for ending, computed in ((1, 500), (2, 500 - 384)):
        scheduler.waiting.append(Sequence(SamplingParams(), [0] * 400 + [ending] * 100, 500, 501))
        step = scheduler.schedule().output
        assert step.lengths.tolist() == [computed]
    assert [np.count_nonzero(blocks) for blocks in step.new_requests[0].cached_blocks] == [6, 2]


LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [1.0 + n for n in range(8)],
    "original_max_position_embeddings": 70,
}


@pytest.mark.parametrize(
    ("rope", "context", "exact"),
    [
        (LONGROPE, 256, range(66, 78)),
        # Past 70 it is exact where it is computed again: each time its scale grows by an eighth.
        ({"rope_type": "dynamic", "factor": 4.0}, 70, [66, 67, 68, 69, 70, 71, 74, 77]),
    ],
)
def test_rope_follows_the_length_and_not_max_tokens(shop, rope, context, exact):
    settings = {"rope_parameters": rope | {"rope_theta": 50.0}, "max_position_embeddings": context}
    model = tiny.save("llama", shop.folder / "model", **settings)
    prompt = np.random.default_rng(0).integers(tiny.VOCAB, size=66).tolist()
    with shop.engine("limits.max_seq_len=256") as engine:
        engine._replicas._max_in_flight = 2
        short, long = engine.generate([Request(prompt, n, **GREEDY) for n in (3, 12)])
    assert short.token_ids == long.token_ids[:3]
    for length in exact:
        wanted = next_logprobs(model, (prompt + long.token_ids)[:length])[-1].max()
        assert long.logprobs[length - 66] == pytest.approx(float(wanted), abs=1e-3)


def test_how_often_a_sequence_is_computed_again():
    rope = Rope(dim=64, rope_theta=1e4, original_max_position_embeddings=4096, factor=4)

    def starts(kind):
        schedule, lengths = RopeSchedule([replace(rope, rope_type=kind)], 32768), [1]
        while (limit := schedule.at(lengths[-1])[1]) < 32768:
            lengths.append(limit + 1)
        return lengths

    assert starts("yarn") == [1]
    assert starts("stepped_ntk") == [1, 4097, 8193, 16385]
    assert sum(starts("dynamic")) < 12 * 32768
