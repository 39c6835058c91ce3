"""What some families' own tokenizer code knows, and their vocabulary files leave out.

transformers has no class for these, and a checkpoint's code is never run.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class TiktokenRules:
    file: str
    pattern: str
    """Splits text into the words that BPE merges within."""
    special_tokens: tuple[str, ...]
    """Their ids follow the file's last rank."""
    end_tokens: tuple[str, ...]
    """The first is the `eos_token`."""
    bos_token: str | None = None
    nfc: bool = False


_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_NO_WORDS = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _pattern(digits: str) -> str:
    return "|".join([_CONTRACTIONS, r"[^\r\n\p{L}\p{N}]?\p{L}+", digits, _NO_WORDS])


_LLAMA3 = TiktokenRules(
    file="tokenizer.model",
    pattern=_pattern(r"\p{N}{1,3}"),
    special_tokens=(
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "<|reserved_special_token_0|>",
        "<|reserved_special_token_1|>",
        "<|finetune_right_pad_id|>",
        "<|reserved_special_token_2|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|python_tag|>",
        *(f"<|reserved_special_token_{number}|>" for number in range(3, 248)),
    ),
    end_tokens=("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"),
    bos_token="<|begin_of_text|>",
)
_QWEN1_MARKERS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_QWEN1 = TiktokenRules(
    file="qwen.tiktoken",
    pattern=_pattern(r"\p{N}"),
    special_tokens=(*_QWEN1_MARKERS, *(f"<|extra_{number}|>" for number in range(205))),
    end_tokens=_QWEN1_MARKERS,
    nfc=True,
)

TIKTOKEN_FILES = {rules.file: rules for rules in (_LLAMA3, _QWEN1)}


def _kimi_pattern() -> str:
    """Words split where their case changes, and Han characters keep to themselves."""
    upper, lower = (
        rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    words = (
        rf"[^\r\n\p{{L}}\p{{N}}]?{letters}{_CONTRACTIONS}?"
        for letters in (f"{upper}*{lower}+", f"{upper}+{lower}*")
    )
    return "|".join([r"\p{Han}+", *words, r"\p{N}{1,3}", _NO_WORDS])


TIKTOKEN_CLASSES = {"TikTokenTokenizer": _kimi_pattern()}
"""The split pattern, by `tokenizer_class`. Their settings list the added tokens by id."""

SENTENCEPIECE_ADDS_BOS = {"meta-llama": True, "baichuan": False}
"""The model types whose own code calls SentencePiece, and whether it puts BOS before a prompt."""

AUTO_TOKENIZER_OPTIONS = {"mistral_format": False}
"""Or tekken.json would go to mistral-common where that is installed, which has no stored form."""

VOCABULARY_FILES = (
    "tokenizer.json",
    "tekken.json",
    "tokenizer.model",
    "tiktoken.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    _QWEN1.file,
    "vocab.json",
    "vocab.txt",
)
"""Any one of these makes a tokenizer. The first that is present is preferred."""
