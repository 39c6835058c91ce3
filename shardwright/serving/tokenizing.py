"""/tokenize and /detokenize, with vLLM's fields."""

from msgspec import Struct

from shardwright.runtime import chat, json_requests
from shardwright.runtime.prompts import Prompts
from shardwright.serving import logprobs, protocol
from shardwright.serving.protocol import Json
from shardwright.system.errors import ShardwrightError


class _Tokenize(Struct):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _Detokenize(Struct):
    tokens: list[int]
    skip_special_tokens: bool = False


def tokenize(data: bytes, prompts: Prompts) -> Json:
    """A text may be longer than the engine holds: that is what a client asks to find out."""
    given = protocol.read_fields(data, {*_Tokenize.__struct_fields__, *chat.FIELDS})
    body, tokenizer = json_requests.convert(given, _Tokenize), prompts.require_tokenizer()
    if (body.prompt is None) == ("messages" not in given):
        raise ShardwrightError("Give either prompt or messages.")
    if body.prompt is None:
        text, _ = protocol.read_messages(given).render(prompts)
        tokens = tokenizer.encode(text, add_special_tokens=False)
    else:
        tokens = tokenizer.encode(body.prompt, body.add_special_tokens)
    spellings = (logprobs.spell(token, tokenizer).text for token in tokens)
    return {
        "count": len(tokens),
        "max_model_len": prompts.longest,
        "tokens": tokens,
        "token_strs": list(spellings) if body.return_token_strs else None,
    }


def detokenize(data: bytes, prompts: Prompts) -> Json:
    given = protocol.read_fields(data, _Detokenize.__struct_fields__)
    body, tokenizer = json_requests.convert(given, _Detokenize), prompts.require_tokenizer()
    if not all(0 <= token < prompts.vocab for token in body.tokens):
        raise ShardwrightError(f"tokens has an id outside the vocabulary of {prompts.vocab}.")
    return {"prompt": tokenizer.decode(body.tokens, body.skip_special_tokens)}
