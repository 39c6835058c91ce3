"""Checking the engine's token ids and chat prompt against the source's own tokenizer files."""

import base64
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import tokenization_auto

from shardwright.runtime.prompts import Prompts
from shardwright.system import files
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization import conversion
from shardwright.validation.samples import DEFAULT_TEXT
from shardwright.validation.source_config import Config

_PLAIN = "The engine is checked on 3 words."
_AWKWARD = "  x = f(12345)\t# Don't\n\n    naïve café, 你好 🙂 "
_CHAT = [
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "It is 4."},
    {"role": "user", "content": "And twice that?"},
]
# From Meta's llama3/tokenizer.py and Qwen's tokenization_qwen.py, which differ in their digits.
_TIKTOKEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class TextCheck:
    reference: str | None
    """What read the source's tokenizer. None if there is none, or nothing could."""
    chat: bool
    """Whether a chat prompt was compared."""
    faults: list[str]


def check_text(prompts: Prompts, folder: Path, config: Config) -> TextCheck:
    """`folder` has the source's files."""
    if prompts.tokenizer is None or prompts.spec.source is None:
        return TextCheck(None, False, [])
    texts = [_PLAIN, _AWKWARD, DEFAULT_TEXT.read_text()]
    ours = [prompts.tokenizer.encode(text) for text in texts]
    loaded = _auto_tokenizer(folder)
    reference, faults = None, list[str]()
    for name, load in _readers(loaded, folder / prompts.spec.source, config).items():
        try:
            theirs = list(map(load(), texts))
        except Exception:  # each library has errors of its own for a file that it cannot read
            continue
        if theirs == ours:
            reference, faults = name, []
            break
        reference = reference or name
        faults.append(_difference("the tokens of a text", name, texts, ours, theirs))
    expected = _chat(loaded)
    if expected is not None and not faults:
        faults += _chat_faults(prompts, loaded, expected, ids=reference == type(loaded).__name__)
    return TextCheck(reference, expected is not None, faults[:1])


def _auto_tokenizer(folder: Path) -> Any:
    # Loading fails for a class of the checkpoint's own, or a foreign format.
    with contextlib.suppress(Exception), conversion.library_settings():
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, mistral_format=False
        )
    return None


def _readers(loaded: Any, vocabulary: Path, config: Config) -> dict[str, Callable[[], Encode]]:
    """The engine must agree with one. The file's own library may overrule a guessed class."""
    path = vocabulary.with_name("tokenizer_config.json")
    settings = files.read_json(path, dict) if path.exists() else {}
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    is_known = bool(named and tokenization_auto.tokenizer_class_from_name(named))
    readers: dict[str, Callable[[], Encode]] = {}
    if loaded is not None and (is_known or not named):
        readers[type(loaded).__name__] = lambda: loaded.encode
    is_meta, is_qwen = config["model_type"] == "meta-llama", vocabulary.name == "qwen.tiktoken"
    if vocabulary.name == "tokenizer.json":
        as_it_is = transformers.PreTrainedTokenizerFast.from_pretrained
        readers["tokenizers"] = lambda: as_it_is(vocabulary.parent).encode
    elif not is_known and (vocabulary.name == "tokenizer.model" or is_qwen):
        adds_bos = settings.get("add_bos_token", is_meta)
        readers["sentencepiece"] = partial(_sentencepiece, vocabulary, adds_bos)
        readers["tiktoken"] = partial(_tiktoken, vocabulary, is_qwen)
    return readers


def _sentencepiece(path: Path, adds_bos: bool) -> Encode:
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return lambda text: list(processor.encode(text, add_bos=adds_bos))


def _tiktoken(path: Path, is_qwen: bool) -> Encode:
    """Llama 3's first special token, which follows the last rank, begins each text."""
    import tiktoken

    lines = (line.split() for line in path.read_bytes().splitlines() if line)
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    pattern = _TIKTOKEN_PATTERN.replace("DIGITS", r"\p{N}" if is_qwen else r"\p{N}{1,3}")
    encoding = tiktoken.Encoding(
        "source", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
    )
    return lambda text: [*([] if is_qwen else [len(ranks)]), *encoding.encode(text)]


def _chat(loaded: Any) -> str | None:
    """None if there is no template, or one that refuses these messages."""
    with contextlib.suppress(Exception):
        return str(loaded.apply_chat_template(_CHAT, add_generation_prompt=True, tokenize=False))
    return None


def _chat_faults(prompts: Prompts, loaded: Any, text: str, ids: bool) -> Iterator[str]:
    """With `ids` off, transformers' class is not the one to encode the template's text."""
    assert prompts.tokenizer
    encode = loaded.encode if ids else prompts.tokenizer.encode
    theirs = encode(text, add_special_tokens=False)
    try:
        ours = prompts.chat(_CHAT)
    except ShardwrightError as error:
        yield f"The engine cannot make a chat prompt, and transformers can: {error}"
        return
    if ours != theirs:
        yield _difference("a chat prompt", "transformers", [text], [ours], [theirs])


def _difference(
    what: str, reader: str, texts: list[str], ours: list[list[int]], theirs: list[list[int]]
) -> str:
    text, mine, right = next(
        one for one in zip(texts, ours, theirs, strict=True) if one[1] != one[2]
    )
    same = next(n for n in range(len(mine) + 1) if mine[n : n + 1] != right[n : n + 1])
    return (
        f"The engine's tokenizer differs from {reader} in {what}. From token {same} of "
        f"{text[:40]!r}, it has {mine[same : same + 5]} for {right[same : same + 5]}."
    )
