"""A byte-level BPE tokenizer of any size, for an engine of random weights."""

import json
import random

import msgspec
import tokenizers

from shardwright.engines.folder import MANIFEST, TOKENIZER, read_manifest
from shardwright.system import files
from shardwright.tokenization.spec import TOKENIZER_FILE, TokenizerSpec

LETTERS = "eeeeetttaaaooiiinnsshhrrdlcumwfgypbvkjxqz"
PUNCTUATION = '""",,::{}[].-_()\\'
END = "<|end|>"


def tokenizer_json(size):
    """Words of about 6 letters, half of them after a space, and 3% runs of punctuation."""
    draw, merges = random.Random(0), []
    vocab = {one: n for n, one in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    words, marks = ["Ġ"] * 26 + list(LETTERS), list(PUNCTUATION)
    while len(vocab) < size - 1:
        pool, endings = (marks, PUNCTUATION) if draw.random() < 0.03 else (words, LETTERS)
        start, ending = draw.choice(pool), draw.choice(endings)
        if start + ending not in vocab and len(start) < 12:
            vocab[start + ending] = len(vocab)
            merges.append([start, ending])
            pool.append(start + ending)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END])
    stored = json.loads(backend.to_str())
    stored["added_tokens"][0]["id"] = size - 1
    stored["model"] |= {"vocab": vocab, "merges": merges}
    return json.dumps(stored)


def linked_engine(engine, folder, **changes):
    """Make `folder` the same engine, with a tokenizer, and with these changes to its manifest."""
    manifest = read_manifest(engine)
    for path in engine.iterdir():
        if path.name != MANIFEST and (manifest.tokenizer.source or path.name != TOKENIZER):
            (folder / path.name).symlink_to(path.resolve())
    if manifest.tokenizer.source is None:
        vocab = manifest.spec.vocab
        (folder / TOKENIZER).mkdir()
        (folder / TOKENIZER / TOKENIZER_FILE).write_text(tokenizer_json(vocab))
        changes["tokenizer"] = TokenizerSpec(source=TOKENIZER_FILE, end_ids=(vocab - 1,))
    files.write_manifest(
        folder / MANIFEST, msgspec.to_builtins(manifest) | msgspec.to_builtins(changes)
    )
