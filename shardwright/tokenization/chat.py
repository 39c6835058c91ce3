"""Turning messages into a prompt with the checkpoint's chat template."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from shardwright.system import files
from shardwright.system.errors import ShardwrightError


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    specials: dict[str, Any]
    """The tokens that it may name, such as `bos_token`."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        settings: dict[str, Any] = {}
        for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
            settings |= files.read_json(path, dict) if path.exists() else {}
        template = settings.get("chat_template")
        if (folder / "chat_template.jinja").exists():
            template = files.read_text(folder / "chat_template.jinja", files.MAX_JSON_BYTES)
        if isinstance(template, list):
            template = next(
                (named["template"] for named in template if named["name"] == "default"), None
            )
        if not template:
            raise ShardwrightError("This model has no chat template. Give it a plain prompt.")
        specials = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        return cls(template, specials)

    def render(self, messages: Iterable[Mapping[str, Any]]) -> str:
        """The template runs in Jinja's sandbox, through transformers' own renderer."""
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import render_jinja_template

        conversation = [dict(message) for message in messages]
        try:
            rendered = render_jinja_template(
                [conversation], chat_template=self.text, add_generation_prompt=True, **self.specials
            )
        except TemplateError as error:
            raise ShardwrightError(f"The chat template refused these messages: {error}") from None
        return str(rendered[0][0])
