"""Faults to plant in an engine that runs in this process, and where validate should find each.

All are for `parallel.tp=2`. benchmarks/planted_faults.py runs every one, and the tests a sample.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec
import tiny
import torch

from shardwright.kernels import attention, attention_cpu, delta_rule, linear_cpu, sampling
from shardwright.models.families import llama, meta, mistral
from shardwright.models.rope import Rope
from shardwright.runtime import request_state
from shardwright.runtime.model_runner import ModelRunner
from shardwright.runtime.request_state import RequestState
from shardwright.runtime.sequence import Sequence
from shardwright.tokenization import chat
from shardwright.tokenization.tokenizer import Tokenizer

LAYER = 1
"""The layer of a fault that is in only one."""


@dataclass(frozen=True)
class Fault:
    title: str
    plant: Callable
    """It takes pytest's MonkeyPatch."""
    where: str
    """A pattern that the message must match."""
    model: str = "llama"
    """One of SMALL_MODELS. A real model may stand for "llama"."""
    words: tuple[str, ...] = ()

    def is_named_in(self, message):
        return bool(re.search(self.where, message or ""))


def _saved(family, **changes):
    return lambda folder: tiny.save(family, folder, dtype=torch.bfloat16, **changes)


_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def _save_chat_model(folder):
    tiny.save("llama", folder, True, torch.bfloat16, max_position_embeddings=1024)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


SMALL_MODELS = {
    "llama": _save_chat_model,
    "mistral-4096": _saved("mistral", sliding_window=4096, max_position_embeddings=8192),
    "dynamic-rope": _saved(
        "llama", rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    ),
    "meta": lambda folder: tiny.save_as_meta(tiny.make("llama").bfloat16(), folder, files=1),
    **{name: _saved(name) for name in ("gemma2", "mixtral", "qwen3.5")},
}


def wrap(patch, owner, name, wrapper):
    """`wrapper` gets the original before the call's own arguments."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *given, **named: wrapper(original, *given, **named))


def in_config(change, family=llama.Llama):
    """We misread the config: `change` takes it, and returns other values for some keys."""

    def spec(original, self, config):
        return original(self, config | change(config))

    return lambda patch: wrap(patch, family, "spec", spec)


def in_layers(change, family=llama.Llama):
    def spec(original, self, config):
        found = original(self, config)
        return replace(found, layers=tuple(map(change, found.layers)))

    return lambda patch: wrap(patch, family, "spec", spec)


def with_mixer(layer, **changes):
    return replace(layer, mixer=msgspec.structs.replace(layer.mixer, **changes))


def in_weights(change, part=f"layer-{LAYER:03}", rank=1):
    """`change` edits the tensors of the parts that match `part`, given the rank's layout."""

    def load(original, self, name):
        tensors = original(self, name)
        if re.fullmatch(part, name) and rank in (None, self._layout.tp.rank):
            tensors = {key: tensor.clone() for key, tensor in tensors.items()}
            change(tensors, self._layout)
        return tensors

    return lambda patch: wrap(patch, ModelRunner, "load", load)


def _rows_of(module, tensors):
    """Its weight, and whatever else has a row for each of its outputs."""
    return [tensor for name, tensor in tensors.items() if name.startswith(f"{module}.")]


def _head_rows(layout):
    """Of the rank's first q, k and v head."""
    mixer = layout.spec.layers[LAYER].mixer
    heads, kv_heads = map(len, mixer.rank_heads(layout.tp))
    starts = (0, heads * mixer.head_dim, (heads + kv_heads) * mixer.head_dim)
    return [slice(start, start + mixer.head_dim) for start in starts]


def _swap_q_and_k(tensors, layout):
    q, k, _ = _head_rows(layout)
    for tensor in _rows_of("qkv", tensors):
        tensor[q], tensor[k] = tensor[k].clone(), tensor[q].clone()


def _lose_values(tensors, layout):
    tensors.get("qkv.scale", tensors["qkv.weight"])[_head_rows(layout)[2]] = 0


def _roll(module, share=1.0):
    """The first `share` of a matrix's rows are off by one."""

    def change(tensors, layout):
        for tensor in _rows_of(module, tensors):
            count = int(len(tensor) * share)
            rows = tensor[:count].view(count, -1).view(torch.uint8)
            rows.copy_(rows.roll(1, 0))

    return change


def dropped_biases(*modules, part=f"layer-{LAYER:03}"):
    def change(tensors, layout):
        for module in modules:
            if (bias := tensors.get(f"{module}.bias")) is not None:
                bias.zero_()

    return in_weights(change, part, rank=None)


def _in_decode_positions(change):
    def prepare(original, self, tokens, num_decodes, spans):
        ids, metadata = original(self, tokens, num_decodes, spans)
        positions = metadata.positions.clone()
        positions[:num_decodes] = change(positions[:num_decodes])
        rotaries = [
            request_state.rotary(rope, frequencies[metadata.req_indices], positions)
            for rope, frequencies in zip(self._ropes, self._frequencies, strict=True)
        ]
        return ids, replace(metadata, rotaries=rotaries)

    return lambda patch: wrap(patch, RequestState, "prepare_inputs", prepare)


def _in_attention(name, wrapper):
    def plant(patch):
        patch.setattr(attention_cpu, "attend", attention.attend)
        wrap(patch, attention, name, wrapper)

    return plant


def _without_itself(gather, metadata, cache, span, first):
    kv = gather(metadata, cache, span, first)
    return kv[:, :, :-1] if span.length == 1 and span.position else kv


def _from_neighbour(blocks_read, metadata, group, span, first):
    spans = metadata.spans
    neighbour = spans[spans.index(span) - 1].req_index if span.length == 1 else span.req_index
    is_as_long = any(one.req_index == neighbour and one.position >= span.position for one in spans)
    read = span._replace(req_index=neighbour) if is_as_long else span
    return blocks_read(metadata, group, read, first)


def _wrapping_pages(blocks_read, metadata, group, span, first):
    blocks = blocks_read(metadata, group, span, first)
    return blocks[torch.arange(len(blocks)) % 8]


def _chunk_alone(gather, metadata, cache, span, first):
    kv = gather(metadata, cache, span, first)
    return kv[:, :, -span.length :] if span.length > 1 else kv


def _by_character(encode, self, text, add_special_tokens=True):
    return [token for character in text for token in encode(self, character, False)]


def _no_generation_prompt(render, spec, messages, variables):
    return render(spec, messages, {**variables, "add_generation_prompt": False})


def _gate_for_up(origins, self, config, layer):
    found = dict(origins(self, config, layer))
    return found | {"gate": found["up"], "up": found["gate"]}


def _in_new_requests(change):
    def add(original, self, new_requests):
        return original(self, [replace(new, **change(new)) for new in new_requests])

    return lambda patch: wrap(patch, RequestState, "add", add)


def _hash_of_edges(hash_blocks, self, count):
    """A block's hash sees only its first and last tokens."""
    tokens, self.tokens = self.tokens, [t * (n % 64 in (0, 63)) for n, t in enumerate(self.tokens)]
    try:
        return hash_blocks(self, count)
    finally:
        self.tokens = tokens


def in_matmul(binder, tokens):
    """In steps of so many tokens, a kernel leaves out the last eighth of its inner dimension."""

    def bind(original, layer, *arguments, **options):
        run = original(layer, *arguments, **options)

        def faulty(x, residual):
            if len(x) in tokens and layer.norm is None:
                x = x.clone()
                x[:, -x.shape[1] // 8 :] = 0
            return run(x, residual)

        return faulty

    return lambda patch: wrap(patch, binder, "bind", bind)


def _stale_state(mix, qkvz, ba, metadata, layer, state):
    """A first token at a multiple of the convolution's taps clears nothing."""
    spans = [span._replace(position=span.position + len(layer.conv.T)) for span in metadata.spans]
    state.matrices.nan_to_num_(0, 0, 0).clamp_(-9, 9)
    state.conv_inputs.nan_to_num_(0, 0, 0).clamp_(-9, 9)
    return mix(qkvz, ba, replace(metadata, spans=spans), layer, state)


def _patched(owner, name, wrapper):
    return lambda patch: wrap(patch, owner, name, wrapper)


def _doubled_theta(layer):
    return with_mixer(
        layer, rope=replace(layer.mixer.rope, rope_theta=2 * layer.mixer.rope.rope_theta)
    )


def _with_feed_forward(**changes):
    return lambda layer: replace(
        layer, feed_forward=msgspec.structs.replace(layer.feed_forward, **changes)
    )


_HEAD = r"layer \d+ on rank \d, head \d+ is off by \S+"
_ONE = f"layer {LAYER} on rank 1, "

PUBLISHED_BEFORE = (
    Fault("Rope theta doubled", in_layers(_doubled_theta), _HEAD),
    Fault("One head's q and k swapped", in_weights(_swap_q_and_k), _ONE + "the projection q"),
    Fault("One KV head's values lost", in_weights(_lose_values), _ONE + "the projection v"),
    Fault(
        "Norm epsilon of 1e-3",
        in_config(lambda config: {"rms_norm_eps": 1e-3}),
        r"layer 0 on rank \d, the projection",
    ),
    Fault(
        "Decoding: the position is off by one",
        _in_decode_positions(lambda p: p + 1),
        _HEAD + " in decoding",
    ),
    Fault(
        "Decoding: a token does not see itself",
        _in_attention("_gather", _without_itself),
        _HEAD + " in decoding",
    ),
    Fault(
        "Decoding: every position is 0",
        _in_decode_positions(lambda p: 0 * p),
        _HEAD + " in decoding",
    ),
    Fault(
        "A request reads its neighbour's cache",
        _in_attention("_blocks_read", _from_neighbour),
        _HEAD + " in decoding",
    ),
    Fault(
        "Pages wrap past 512 tokens",
        _in_attention("_blocks_read", _wrapping_pages),
        _HEAD + " in .* past position 512",
    ),
    Fault(
        "A sliding window of 4,096 is ignored",
        in_layers(lambda layer: with_mixer(layer, window=0), mistral.Mistral),
        _HEAD + " in .* past position 4096",
        "mistral-4096",
    ),
    Fault(
        "Dynamic rope is ignored",
        _patched(Rope, "_stretch", lambda *given: 1.0),
        _HEAD,
        "dynamic-rope",
        ("limits.max_seq_len=2048",),
    ),
    Fault(
        "The tokenizer splits by character",
        _patched(Tokenizer, "encode", _by_character),
        "tokenizer differs",
    ),
    Fault(
        "A chat prompt lacks its generation prompt",
        _patched(chat, "render", _no_generation_prompt),
        "in a chat prompt",
    ),
    Fault(
        "Gate and up swapped in Meta's format",
        _patched(meta.MetaLlama, "origins", _gate_for_up),
        "layer 0 on ranks 0 to 1, the feed-forward part",
        "meta",
    ),
)
"""By 0.2.0, in bfloat16 or in fp8. So was a GPT-2 that lacked any one bias."""

OTHERS = (
    Fault(
        "A tenth of one MLP's output rows shifted",
        in_weights(_roll("down", 0.1)),
        _ONE + "the feed-forward part",
    ),
    Fault(
        "One output projection's rows shifted",
        in_weights(_roll("out")),
        _ONE + "the output projection",
    ),
    Fault(
        "One rank's embedding rows shifted",
        in_weights(_roll("tokens"), "embedding", 0),
        "the embedding",
    ),
    Fault("The final norm's weights shifted", in_weights(_roll("final_norm"), "head"), "the head"),
    Fault(
        "GELU for SiLU", in_layers(_with_feed_forward(activation="gelu")), "the feed-forward part"
    ),
    Fault(
        "Attention scores 5% too large",
        in_layers(lambda layer: with_mixer(layer, scale=1.05 * layer.mixer.head_dim**-0.5)),
        _HEAD,
    ),
    Fault("A matmul is wrong for 4 tokens only", in_matmul(linear_cpu, [4]), "in a step of 4"),
    Fault(
        "A chunk does not see the chunks before it",
        _in_attention("_gather", _chunk_alone),
        _HEAD + " in prefill",
    ),
    Fault(
        "A prefix-cache hit gets the wrong page",
        _in_new_requests(
            lambda new: {"cached_blocks": [[b + 1 for b in one] for one in new.cached_blocks]}
        ),
        # The wrong page may never have been written.
        _HEAD + r" in .* after a prefix-cache hit|not finite, first in layer \d+ on rank \d",
    ),
    Fault(
        "The prefix cache's hash misses tokens",
        _patched(Sequence, "hash_blocks", _hash_of_edges),
        "from the prefix cache",
    ),
    Fault(
        "Penalties forget the output on preemption",
        _in_new_requests(lambda new: {"output": []}),
        "The sampler drew",
    ),
    Fault(
        "top_k is ignored",
        _in_new_requests(lambda new: {"params": replace(new.params, top_k=0)}),
        "The sampler drew .* top_k=4",
    ),
    Fault(
        "Sampling is always greedy",
        _patched(sampling, "_gumbel", lambda *given: torch.zeros(())),
        "always drew the likeliest",
    ),
    Fault(
        "A sliding window is one too wide",
        _patched(
            attention,
            "first_visible",
            lambda first, position, window: first(position, window and window + 1),
        ),
        _HEAD + " in .* past position 20",
        "gemma2",
    ),
    Fault(
        "One expert's output rows shifted",
        in_weights(_roll("expert_down", 0.1)),
        f"layer {LAYER} .* the feed-forward part",
        "mixtral",
    ),
    Fault(
        "The router's rows shifted",
        in_weights(_roll("router", 0.5), rank=None),
        f"layer {LAYER} .* the feed-forward part",
        "mixtral",
    ),
    Fault(
        "A recurrent state is not cleared",
        _patched(delta_rule, "mix", _stale_state),
        _HEAD,
        "qwen3.5",
    ),
)

FAULTS = {fault.title: fault for fault in (*PUBLISHED_BEFORE, *OTHERS)}
