"""Vocabulary files that only their family's own code reads, as `tokenizers` objects."""

import base64
import binascii
from pathlib import Path
from typing import Annotated, Any

import msgspec
from sentencepiece import sentencepiece_model_pb2
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.tokenization_utils_base import generate_merges

from shardwright.models.families.tokenizers import TiktokenRules

SpecialTokens = dict[str, str]
"""By role, such as `bos_token`."""

_SPACE = "\u2581"


class _Added(msgspec.Struct):
    content: str
    special: bool = False


_AddedTokens = dict[Annotated[int, msgspec.Meta(ge=0, le=1 << 20)], _Added]


def is_tiktoken(path: Path) -> bool:
    """Its lines are `base64 rank`. The name does not tell: SentencePiece uses the same one."""
    with path.open("rb") as file:
        token, _, rank = file.readline(256).partition(b" ")
    try:
        return bool(base64.b64decode(token, validate=True)) and rank.strip().isdigit()
    except binascii.Error:
        return False


def read_tiktoken(path: Path, rules: TiktokenRules) -> tuple[Tokenizer, SpecialTokens]:
    tokenizer = _tiktoken_vocabulary(path, rules.pattern)
    tokenizer.add_special_tokens(_special(rules.special_tokens))
    if rules.nfc:
        tokenizer.normalizer = normalizers.NFC()
    roles = {"eos_token": rules.end_tokens[0]}
    if rules.bos_token:
        roles["bos_token"] = rules.bos_token
        _begin_with(tokenizer, rules.bos_token)
    return tokenizer, roles


def read_numbered_tiktoken(path: Path, pattern: str, settings: dict[str, Any]) -> Tokenizer:
    """The added tokens keep the ids in the settings. transformers would close the gaps in them."""
    tokenizer = _tiktoken_vocabulary(path, pattern)
    added = msgspec.convert(settings.get("added_tokens_decoder", {}), _AddedTokens, str_keys=True)
    tokens = (
        added.get(number) or _Added(f"<|reserved_token_{number}|>", special=True)
        for number in range(tokenizer.get_vocab_size(), max(added, default=-1) + 1)
    )
    tokenizer.add_tokens(
        [AddedToken(token.content, normalized=False, special=token.special) for token in tokens]
    )
    return tokenizer


def _tiktoken_vocabulary(path: Path, pattern: str) -> Tokenizer:
    converter: Any = TikTokenConverter
    tokenizer: Tokenizer = converter(vocab_file=str(path), pattern=pattern).converted()
    return tokenizer


def read_sentencepiece(path: Path, add_bos: bool) -> tuple[Tokenizer, SpecialTokens]:
    """It encodes the text between special tokens as `SentencePieceProcessor.encode` does."""
    schema: Any = sentencepiece_model_pb2
    proto = schema.ModelProto.FromString(path.read_bytes())
    trainer, kinds = proto.trainer_spec, proto.SentencePiece
    user_defined = [piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED]
    tokenizer = Tokenizer(_model(proto, keep_whole=bool(user_defined)))
    tokenizer.normalizer = _normalizer(proto.normalizer_spec)
    if user_defined:  # these are matched first, and never merged with their neighbours
        longest_first = sorted(user_defined, key=len, reverse=True)
        pattern = "|".join("".join(rf"\x{{{ord(c):X}}}" for c in one) for one in longest_first)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    controls = [one.piece for one in proto.pieces if one.type in (kinds.CONTROL, kinds.UNKNOWN)]
    tokenizer.add_special_tokens(_special(tuple(controls)))
    ids = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    roles = {role: proto.pieces[index].piece for role, index in ids.items() if index >= 0}
    if add_bos and "bos_token" in roles:
        _begin_with(tokenizer, roles["bos_token"])
    return tokenizer, roles


def _model(proto: Any, keep_whole: bool) -> models.Model:
    trainer = proto.trainer_spec
    if trainer.model_type == trainer.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        return models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    if trainer.model_type != trainer.BPE:
        raise ValueError("its SentencePiece model is neither BPE nor unigram")
    vocab = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    scores = {one.piece: one.score for one in proto.pieces if one.type == one.NORMAL}
    return models.BPE(
        vocab,
        generate_merges({piece: vocab[piece] for piece in scores}, scores),
        unk_token=proto.pieces[trainer.unk_id].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=keep_whole,
    )


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])


def _special(tokens: tuple[str, ...]) -> list[AddedToken]:
    return [AddedToken(token, special=True, normalized=False) for token in tokens]


def _begin_with(tokenizer: Tokenizer, token: str) -> None:
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[token, "$A"],
        pair=[token, "$A", f"{token}:1", "$B:1"],
        special_tokens=[(token, tokenizer.token_to_id(token))],
    )
