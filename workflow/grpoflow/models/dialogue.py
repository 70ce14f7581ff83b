"""The tokens around a policy's turns. What the policy wrote is never decoded and tokenised again."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from grpoflow.core.records import Example
from grpoflow.errors import UserError
from grpoflow.models.chats import FIXED_DATE
from grpoflow.models.renderer import Renderer
from grpoflow.models.tool_calls import CALL_FORM, ToolCall, read_calls

log = logging.getLogger(__name__)

Chat = list[dict[str, Any]]

_REPLY, _RESULT = "GRPOFLOWREPLY", "GRPOFLOWRESULT"
#: Stands for the turns so far, so that the template shows what it puts after a reply.
_EARLIER: Chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _REPLY}]
_PLAIN_TOOLS = "You can call these tools:\n{schemas}\nTo call one, write {form} and end your turn."


class Dialogue:
    """A model's chat template with some tools. If the template cannot carry them, they go into the messages."""

    def __init__(self, renderer: Renderer, schemas: Sequence[dict[str, Any]], thinking: bool) -> None:
        self._renderer, self._schemas, self._thinking = renderer, list(schemas), thinking
        self._tokenizer = renderer.tokenizer
        special = (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._ends = tuple(self._tokenizer.decode([token]).strip() for token in renderer.stop_ids)
        #: How the template writes a call: `tagged` or `bare`, or `plain` if our own format stands in.
        self.form = self._form() if schemas else "plain"
        if schemas and self.form == "plain":
            log.info("the model's chat template has no tool calls that grpoflow reads, so the plain format is used")

    def opening_ids(self, example: Example) -> tuple[int, ...]:
        """The tokens before the policy's first turn."""
        chat = self._renderer.messages(example)
        chat[-1]["content"] = self._as_text(chat[-1]["content"])
        if self._schemas and self.form == "plain":
            schemas = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in self._schemas)
            offer, first = _PLAIN_TOOLS.format(schemas=schemas, form=CALL_FORM), chat[0]["content"]
            chat[0]["content"] = f"{first}\n\n{offer}" if chat[0]["role"] == "system" else f"{offer}\n\n{first}"
        return tuple(self._encode(self._checked(chat, self.form != "plain") + self._renderer.shown(example.begun)))

    def observation_ids(self, observations: Sequence[str], from_tools: bool, truncated: bool) -> list[int]:
        """The tokens between two of the policy's turns. They end the first one, unless the policy did so itself."""
        texts = list(map(self._as_text, observations))
        if from_tools and self.form != "plain":
            messages = [{"role": "tool", "content": text} for text in texts]
        else:
            shown = (f"<tool_response>\n{text}\n</tool_response>" if from_tools else text for text in texts)
            messages = [{"role": "user", "content": "\n".join(shown)}]
        _, found, after = self._checked([*_EARLIER, *messages], False).partition(_REPLY)
        if not found:
            raise UserError("the model's chat template drops earlier replies, so it cannot serve several turns")
        ids = self._encode(after)
        if truncated or not after.lstrip().startswith(self._ends):
            return ids
        return ids[next((place + 1 for place, token in enumerate(ids) if token in self._renderer.stop_ids), 0) :]

    def calls(self, reply: str) -> list[ToolCall]:
        """The tool calls in a reply. There are none in a task without tools, whatever the reply holds."""
        return read_calls(reply, self.form == "bare") if self._schemas else []

    def _form(self) -> str:
        """The template must show the tools, write a call that we read back, and show a tool's result."""
        call = ToolCall(self._schemas[0]["function"]["name"], {"x": "y"})
        function = {"name": call.name, "arguments": call.arguments}
        made = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
        with suppress(TemplateError, TypeError):
            prompt = self._render(_EARLIER[:1], True)
            answered = self._render([*_EARLIER, {"role": "tool", "content": _RESULT}], False)
            if call.name in prompt and prompt != self._render(_EARLIER[:1], False) and _RESULT in answered:
                whole = self._render([_EARLIER[0], made], True, False)
                if call in read_calls(whole):
                    return "tagged"
                parts = self._special.split(whole.removeprefix(prompt))
                if any(read_calls(part.strip(), True) == [call] for part in parts):
                    return "bare"
        return "plain"

    def _as_text(self, text: str) -> str:
        """A space goes into each special token, or an observation could open turns of its own."""
        return self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _checked(self, chat: Chat, with_tools: bool) -> str:
        try:
            return self._render(chat, with_tools)
        except TemplateError as error:
            raise UserError(f"the model's chat template says {error}") from None

    def _render(self, chat: Chat, with_tools: bool, asks: bool = True) -> str:
        options = {"tools": self._schemas if with_tools else None, "enable_thinking": self._thinking, **FIXED_DATE}
        return str(self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=asks, **options))
