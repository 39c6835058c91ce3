"""Splitting a model's reply into reasoning, content and tool calls, as its text arrives.

The parts are the same wherever the text is cut: what may yet turn out to be a marker is held back.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from shardwright.models.families.call_formats import CallFormat, ReasoningFormat
from shardwright.tokenization.call_reader import MARKER, filler, openings, read_call
from shardwright.tokenization.tools import NAME, Tool, ToolCall

Thinking = Literal["optional", "begun", "over"]
"""Where the prompt leaves off. A template may open the reasoning itself, or close it."""

_CHANNEL_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(rf"to=(?:functions\.)?({NAME})")


@dataclass(frozen=True)
class Text:
    kind: Literal["reasoning", "content"]
    text: str


Part = Text | ToolCall


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What one chat's reply may hold."""

    calls: CallFormat
    reasoning: ReasoningFormat | None = None
    thinking: Thinking = "optional"
    tools: Mapping[str, Tool] = field(default_factory=dict)
    """Those that it may call. With none, all is content."""
    parallel: bool = True
    calls_first: bool = False
    """Calls come before any content or not at all, as a structured answer may quote a marker."""

    @property
    def markers(self) -> set[str]:
        """Those that must stay in the text, even if they are special tokens."""
        if self.calls.has_channels:
            return {*_CHANNEL_MARKERS, *_MESSAGE_ENDS}
        forms = [self.reasoning.open, self.reasoning.close] if self.reasoning else []
        if self.tools:
            forms += self.calls.forms
        return set(MARKER.findall(" ".join(forms)))

    def parser(self) -> "ReplyParser":
        return _ChannelParser(self) if self.calls.has_channels else ReplyParser(self)


class ReplyParser:
    """Reasoning comes first, then content, then calls. Whitespace between them is dropped."""

    def __init__(self, format: ReplyFormat) -> None:
        self.num_calls = 0
        self._format = format
        self._text = ""
        self._trims_start = format.thinking == "begun"
        self._has_content = self._within_call = False
        states = {"optional": self._start, "begun": self._reasoning, "over": self._content}
        self._state = states[format.thinking]

    def feed(self, text: str, final: bool = False) -> list[Part]:
        """The parts that this text settles. With `final`, all that are left."""
        self._text += text
        # A call is read from its start each time, so a long one is read only where it may end.
        if self._within_call and not (final or "}" in text or ">" in text):
            return []
        self._within_call = False
        parts: list[Part] = []
        state = None
        while state != self._state:
            state = self._state
            parts += state(final)
        return parts

    def _start(self, final: bool) -> Iterable[Part]:
        reasoning, text = self._format.reasoning, self._text.lstrip()
        if reasoning and text.startswith(reasoning.open):
            self._text, self._trims_start = text.removeprefix(reasoning.open), True
            self._state = self._reasoning
        elif final or not (reasoning and reasoning.open.startswith(text)):
            self._state = self._content
        return ()

    def _reasoning(self, final: bool) -> Iterator[Part]:
        assert self._format.reasoning
        close = self._format.reasoning.close
        text, found = self._take_until([close], final)
        if text:
            yield Text("reasoning", text)
        if found:
            self._text, self._trims_start = self._text.removeprefix(close), True
            self._state = self._content

    def _content(self, final: bool) -> Iterator[Part]:
        format = self._format
        markers = openings(format.calls) if format.tools else []
        if format.tools and not self._has_content:
            start = self._text.lstrip()
            if start.startswith((*markers,) if format.calls.is_marked else (*markers, "{")):
                self._state = self._calls
                return
            if not final and any(marker.startswith(start) for marker in markers):
                return
        text, found = self._take_until([] if format.calls_first else markers, final)
        if text:
            self._has_content = True
            yield Text("content", text)
        if found:
            self._state = self._calls

    def _calls(self, final: bool) -> Iterator[Part]:
        """Text that is no call is held to the end, and is then content."""
        format = self._format
        skipped = filler(format.calls)
        while self._text:
            start = skipped.match(self._text).end()  # type: ignore[union-attr]
            if found := read_call(self._text, start, format.calls, format.tools, final):
                call, end = found
                self._text = self._text[end:]
                yield from self._count(call)
            elif not final:
                self._within_call = True
                return
            else:
                start = start if self.num_calls else 0
                rest = self._text[start:]
                later = (rest.find(marker, 1) for marker in openings(format.calls))
                end = min((place for place in later if place > 0), default=len(rest))
                self._text = rest[end:]
                if text := rest[:end].lstrip() if self._trims_start else rest[:end]:
                    yield Text("content", text)

    def _count(self, call: ToolCall) -> Iterator[Part]:
        self.num_calls += 1
        if self._format.parallel or self.num_calls == 1:
            yield call

    def _take_until(self, markers: list[str], final: bool) -> tuple[str, bool]:
        """Take the text before the first marker, and say whether there is one."""
        text = self._text
        places = [place for marker in markers if (place := text.find(marker)) >= 0]
        end = min(places, default=len(text))
        if not (places or final):
            end -= _partial_marker(text, markers)
        taken = text[:end].rstrip() if markers and (places or not final) else text[:end]
        self._text = text[end if places else len(taken) :]
        if self._trims_start:
            taken = taken.lstrip()
            self._trims_start = not taken
        return taken, bool(places)


class _ChannelParser(ReplyParser):
    """Messages of the form `HEADER<|message|>BODY<|end|>`."""

    def __init__(self, format: ReplyFormat) -> None:
        super().__init__(format)
        self._header = ""
        self._state = self._body if format.thinking == "over" else self._read_header

    def _read_header(self, final: bool) -> Iterator[Part]:
        header, found, body = self._text.partition("<|message|>")
        if found:
            self._header, self._text = header, body
            self._state = self._body
        elif final and header and not self._header and "<|" not in header:  # it has no channels
            self._text = ""
            yield Text("content", header)

    def _body(self, final: bool) -> Iterator[Part]:
        calls, tools = self._format.calls, self._format.tools
        if tools and (recipient := _RECIPIENT.search(self._header)):
            head = f"{calls.call_open}{recipient[1]}{calls.name_close}"
            if read := read_call(head + self._text, 0, calls, tools, final):
                call, end = read
                self._text, self._state = self._text[end - len(head) :], self._read_header
                yield from self._count(call)
            if read or not final:
                self._within_call = not read
                return
        text, found = self._take_until(list(_MESSAGE_ENDS), final)
        if text:
            yield Text("reasoning" if "<|channel|>analysis" in self._header else "content", text)
        if found:
            self._state = self._read_header


def _partial_marker(text: str, markers: list[str]) -> int:
    """How many of the text's last characters begin a marker."""
    sizes = (
        size
        for marker in markers
        if marker[0] in text[-len(marker) :]
        for size in range(1, len(marker))
        if text.endswith(marker[:size])
    )
    return max(sizes, default=0)
