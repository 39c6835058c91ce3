"""Text to tokens and back, from a tokenizer's data file. No checkpoint's own code is ever run."""

import base64
import re
import threading
from abc import ABC, abstractmethod
from pathlib import Path

from shardwright.checkpoints.tokenizer_files import TokenizerSpec
from shardwright.system.errors import ShardwrightError

CHARACTERS_A_TOKEN = 32
"""Far above any tokenizer's average: text past this many for each token wanted is not encoded."""

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By their distance from the end of the ordinary vocabulary.
_LLAMA3_SPECIALS = {
    "<|begin_of_text|>": 0,
    "<|end_of_text|>": 1,
    "<|start_header_id|>": 6,
    "<|end_header_id|>": 7,
    "<|eom_id|>": 8,
    "<|eot_id|>": 9,
    "<|python_tag|>": 10,
}
_QWEN_SPECIALS = {"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2}


class Tokenizer(ABC):
    end_ids: tuple[int, ...] = ()
    """End tokens that the data file itself names."""

    @abstractmethod
    def encode(self, text: str, bare: bool = False) -> list[int]:
        """With the tokens that the model expects first, unless `bare`."""

    @abstractmethod
    def decode(self, tokens: list[int]) -> str:
        """Without special tokens."""


def load_tokenizer(folder: Path, spec: TokenizerSpec) -> Tokenizer | None:
    try:
        match spec.kind:
            case "tokenizers" | "gpt2":
                return _Tokenizers(folder, spec)
            case "sentencepiece":
                return _SentencePiece(folder / "tokenizer.model", spec.add_bos)
            case "llama3":
                ends = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]
                return _Tiktoken(folder / "tokenizer.model", r"\p{N}{1,3}", _LLAMA3_SPECIALS, ends)
            case "qwen":
                return _Tiktoken(
                    folder / "qwen.tiktoken", r"\p{N}", _QWEN_SPECIALS, [*_QWEN_SPECIALS]
                )
            case None:
                return None
    except Exception as error:  # these libraries raise bare Exceptions and RuntimeErrors
        raise ShardwrightError(f"The tokenizer in {folder} cannot be read: {error}") from None


class _Tokenizers(Tokenizer):
    def __init__(self, folder: Path, spec: TokenizerSpec) -> None:
        import tokenizers

        if spec.kind == "gpt2":
            self._inner = tokenizers.ByteLevelBPETokenizer(
                str(folder / "vocab.json"), str(folder / "merges.txt")
            )
            self._inner.add_special_tokens(["<|endoftext|>"])
        else:
            self._inner = tokenizers.Tokenizer.from_str(
                (folder / "tokenizer.json").read_text("utf-8-sig")
            )
        self._inner.no_truncation()
        self._inner.no_padding()

    def encode(self, text: str, bare: bool = False) -> list[int]:
        if threading.current_thread() is threading.main_thread():
            return list(self._inner.encode(text, add_special_tokens=not bare).ids)
        # Only the batch call lets other threads run. Its pool would upset a process that forks.
        return list(self._inner.encode_batch([text], add_special_tokens=not bare)[0].ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._inner.decode(tokens, skip_special_tokens=True))


class _SentencePiece(Tokenizer):
    def __init__(self, path: Path, add_bos: bool) -> None:
        import sentencepiece

        self._inner = inner = sentencepiece.SentencePieceProcessor(model_file=str(path))
        self._start = [inner.bos_id()] if add_bos and inner.bos_id() >= 0 else []
        self.end_ids = (inner.eos_id(),)
        self._controls = {
            inner.id_to_piece(n): n for n in (inner.bos_id(), inner.eos_id()) if n >= 0
        }

    def encode(self, text: str, bare: bool = False) -> list[int]:
        tokens = [] if bare else list(self._start)
        for piece in re.split(f"({'|'.join(map(re.escape, self._controls)) or '$^'})", text):
            tokens += (
                [self._controls[piece]] if piece in self._controls else self._inner.encode(piece)
            )
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self._inner.decode([token for token in tokens if token < len(self._inner)]))


class _Tiktoken(Tokenizer):
    def __init__(self, path: Path, digits: str, specials: dict[str, int], ends: list[str]) -> None:
        import tiktoken

        lines = map(bytes.split, path.read_bytes().splitlines())
        ranks = {base64.b64decode(line[0]): int(line[1]) for line in lines if line}
        ids = {name: len(ranks) + offset for name, offset in specials.items()}
        pattern = _WORDS.replace("DIGITS", digits)
        self._inner = tiktoken.Encoding(
            path.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=ids
        )
        self._ordinary = len(ranks)
        self._start = [ids[name] for name in ids if name == "<|begin_of_text|>"]
        self.end_ids = tuple(ids[name] for name in ends)

    def encode(self, text: str, bare: bool = False) -> list[int]:
        return ([] if bare else self._start) + self._inner.encode(text, allowed_special="all")

    def decode(self, tokens: list[int]) -> str:
        return self._inner.decode([token for token in tokens if token < self._ordinary])
