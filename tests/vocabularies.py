"""Each way in which a tokenizer can be saved, with the reference that says what it means."""

import base64
import io
import json
import re
import unicodedata

import sentencepiece
import tiktoken
import tokenizers
import transformers

from shardwright.validation.samples import DEFAULT_TEXT

VOCAB = 720
TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}<|open|>{{ m.name or m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}[{{ call.function | tojson }}]{% endfor %}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
    "{% if enable_thinking is false %}at once{% endif %}"
)
_CORPUS = [*DEFAULT_TEXT.read_text().splitlines(), *["水山 é 1234 12 123"] * 9]
_MARKERS = ["<|open|>", "<|close|>"]
_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def write_json(path, **values):
    path.write_text(json.dumps(values))


def sentencepiece_file(folder, **changes):
    """400 pieces, trained as Llama's were."""
    settings = {"vocab_size": 400, "model_type": "bpe", "byte_fallback": True}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    data = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS), model_writer=data, minloglevel=2, **settings | changes
    )
    (folder / "tokenizer.model").write_bytes(data.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=data.getvalue())


def byte_level():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(_CORPUS, 400, special_tokens=["<|endoftext|>"], show_progress=False)
    return trained


def tiktoken_file(path):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocab = byte_level().get_vocab()
    pieces = [bytes(map(byte_of.get, token)) for token in sorted(vocab, key=vocab.get)[1:]]
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))
    path.write_bytes(b"".join(lines))
    return {piece: rank for rank, piece in enumerate(pieces)}


def _llama_settings(folder, **more):
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **_NAMES}
    write_json(folder / "tokenizer_config.json", **settings, chat_template=TEMPLATE, **more)


def _saved_by_transformers(folder):
    trained = tokenizers.Tokenizer.from_str(byte_level().to_str())
    trained.enable_truncation(8)
    trained.enable_padding(length=64)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained, bos_token="<s>", eos_token="<|close|>", add_bos_token=True
    )
    tokenizer.add_tokens([tokenizers.AddedToken("<|open|>", rstrip=True, special=True), "ferry"])
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "tools"}
    tokenizer.save_pretrained(folder)


def _bare_json(folder):
    byte_level().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def _split_special_tokens(folder):
    _bare_json(folder)
    write_json(folder / "tokenizer_config.json", split_special_tokens=True)


def _vocab_and_merges(folder):
    byte_level().save_model(str(folder))
    write_json(folder / "added_tokens.json", **{"<|open|>": 400, "<|close|>": 401})
    write_json(folder / "special_tokens_map.json", eos_token="<|close|>")
    named = [{"name": "default", "template": TEMPLATE}]
    write_json(folder / "tokenizer_config.json", add_prefix_space=True, chat_template=named)


def _sentencepiece_with_markers(folder):
    sentencepiece_file(folder)
    added = {400 + n: {"content": text, "special": True} for n, text in enumerate(_MARKERS)}
    _llama_settings(folder, legacy=True, added_tokens_decoder=added)


def _sentencepiece_with_added_tokens_file(folder):
    sentencepiece_file(folder)
    write_json(folder / "added_tokens.json", **{"<|open|>": 400, "<|close|>": 401})
    _llama_settings(folder, legacy=False, add_eos_token=True)


def _converted_sentencepiece(folder):
    _sentencepiece_with_markers(folder)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)


def _unigram(folder):
    sentencepiece_file(folder, model_type="unigram", vocab_size=380)
    _llama_settings(folder)


def _sentencepiece_of_gemma(folder):
    sentencepiece_file(folder, add_dummy_prefix=False, user_defined_symbols=[*_MARKERS, "\n\n"])
    settings = {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, **_NAMES}
    write_json(folder / "tokenizer_config.json", **settings, chat_template=TEMPLATE)


def _tiktoken_with_settings(folder):
    size = len(tiktoken_file(folder / "tokenizer.model"))
    added = {size + n: {"content": text, "special": True} for n, text in enumerate(_MARKERS)}
    write_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        added_tokens_decoder=added,
        eos_token="<|close|>",
        chat_template=TEMPLATE,
    )


READ_BY_TRANSFORMERS = {
    "saved by transformers": ("llama", _saved_by_transformers),
    "tokenizer.json alone": ("qwen2", _bare_json),
    "split_special_tokens": ("gpt2", _split_special_tokens),
    "vocab.json and merges.txt": ("gpt2", _vocab_and_merges),
    "vocab.json of another family": ("qwen2", _vocab_and_merges),
    "sentencepiece with markers": ("llama", _sentencepiece_with_markers),
    "sentencepiece with added_tokens.json": ("llama", _sentencepiece_with_added_tokens_file),
    "sentencepiece converted": ("mistral", _converted_sentencepiece),
    "sentencepiece unigram": ("phi3", _unigram),
    "sentencepiece with user-defined pieces": ("llama", _sentencepiece_of_gemma),
    "tiktoken with settings": ("llama", _tiktoken_with_settings),
}
"""Each with a family of tiny.CONFIGS, and a function that writes its files into a folder."""


def _tiktoken_encoder(path, digits, specials):
    ranks = tiktoken_file(path)
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits + "|"
        r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    ids = {name: len(ranks) + offset for name, offset in specials.items()}
    encoding = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens=ids)
    return lambda text: encoding.encode(text, allowed_special="all")


def _sentencepiece_encoder(processor):
    """Meta's and Baichuan's classes: the control tokens, and SentencePiece between them."""

    def encode(text):
        parts = re.split("(</?s>|<unk>)", text)
        ids = (processor.encode(p) if p not in _NAMES.values() else [processor[p]] for p in parts)
        return [token for part in ids for token in part]

    return encode


def llama3(folder):
    specials = {"<|begin_of_text|>": 0, "<|end_of_text|>": 1, "<|eom_id|>": 8, "<|eot_id|>": 9}
    encode = _tiktoken_encoder(folder / "tokenizer.model", r"\p{N}{1,3}", specials)
    ends = encode("<|end_of_text|><|eom_id|><|eot_id|>")
    return lambda text: encode("<|begin_of_text|>" + text), ends


def llama2(folder):
    encode = _sentencepiece_encoder(sentencepiece_file(folder))
    return lambda text: [1, *encode(text)], [2]


def qwen1(folder):
    specials = {"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2, "<|extra_1|>": 4}
    encode = _tiktoken_encoder(folder / "qwen.tiktoken", r"\p{N}", specials)
    code = {"AutoTokenizer": ["tokenization_qwen.QWenTokenizer", None]}
    write_json(folder / "tokenizer_config.json", tokenizer_class="QWenTokenizer", auto_map=code)
    ends = encode("<|endoftext|><|im_start|><|im_end|>")
    return lambda text: encode(unicodedata.normalize("NFC", text)), ends


def kimi(folder):
    """Its added tokens leave gaps between their ids."""
    ranks = tiktoken_file(folder / "tiktoken.model")
    word, ending = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
    pattern = rf"[\p{{Han}}]+|{word}{upper}*{lower}+{ending}|{word}{upper}+{lower}*{ending}|"
    pattern += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    offsets = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 4, "<|open|>": 11, "[PAD]": 255}
    ids = {name: len(ranks) + offset for name, offset in offsets.items()}
    write_json(
        folder / "tokenizer_config.json",
        tokenizer_class="TikTokenTokenizer",
        auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        added_tokens_decoder={ids[t]: {"content": t, "special": t != "<|open|>"} for t in ids},
        bos_token="[BOS]",
        eos_token="[EOS]",
        pad_token="[PAD]",
    )
    encoding = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens=ids)
    return lambda text: encoding.encode(text, allowed_special="all"), [ids["[EOS]"]]


def baichuan(folder):
    processor = sentencepiece_file(folder, add_dummy_prefix=False, user_defined_symbols=_MARKERS)
    write_json(
        folder / "tokenizer_config.json",
        tokenizer_class="BaichuanTokenizer",
        auto_map={"AutoTokenizer": ["tokenization_baichuan.BaichuanTokenizer", None]},
        add_bos_token=False,
        eos_token={"__type": "AddedToken", "content": "</s>", "single_word": True},
    )
    return _sentencepiece_encoder(processor), [2]
