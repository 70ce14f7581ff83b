"""The one way from prompts to token ids and from token ids to completions."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from grpoflow.config.tasks import TaskConfig
from grpoflow.core.records import Completion, Example, Sample
from grpoflow.errors import UserError
from grpoflow.models.chats import FIXED_DATE, chat_of
from grpoflow.models.fetch import Pretrained
from grpoflow.planning.shared import Shared

#: For base models, which have no chat template of their own.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ {'user': 'User: ', 'assistant': 'Assistant: '}.get(message.role, '') }}{{ message.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_SEAMS = 16  # tokens that joining a prompt to its template can add


class Renderer:
    """A model's tokenizer, with a task's system message and template."""

    def __init__(
        self,
        source: Pretrained,
        task: TaskConfig | None,
        trust_remote_code: bool = False,
        shared: Shared | None = None,
        tokenizer: Path | None = None,
    ) -> None:
        """`tokenizer` is the folder of another one than the model's own."""
        self._task, self._name = task, source.name
        try:
            self.tokenizer = (shared or Shared()).once(
                ("tokenizer", source),
                lambda: AutoTokenizer.from_pretrained(tokenizer or source.folder, trust_remote_code=trust_remote_code),
            )
            config = AutoConfig.from_pretrained(source.folder, trust_remote_code=trust_remote_code).get_text_config()
        except (OSError, ValueError) as error:
            raise source.load_error(error) from None
        self.has_template = bool(self.tokenizer.chat_template)
        self.tokenizer.chat_template = self.tokenizer.chat_template or PLAIN_TEMPLATE
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
            # Past this length transformers changes the positions of a whole batch, so no two passes would agree.
            self.context = rope["original_max_position_embeddings"]
        self.vocabulary: int = config.vocab_size

        holders = [self.tokenizer, config]
        if (source.folder / "generation_config.json").exists():
            holders.append(GenerationConfig.from_pretrained(source.folder))
        ends = [getattr(holder, "eos_token_id", None) for holder in holders]
        self.stop_ids = frozenset(
            token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])
        )
        self._lead, self._end_of_turn = self._reply_frame()
        self.stop_ids |= {self._end_of_turn} - {None}
        self._opens_thinking = self._text(Example("", "")).rstrip().endswith("<think>")
        self._framing = len(self.render([Example("", "")])[0]) + _SEAMS

    def render(self, examples: Sequence[Example]) -> list[tuple[int, ...]]:
        """The token ids that the policy is shown for each example."""
        texts = [self._text(example) + self.shown(example.begun) for example in examples]
        return [tuple(ids) for ids in self.tokenizer(texts, add_special_tokens=False)["input_ids"]] if texts else []

    def shown(self, reply: str) -> str:
        """A reply without the tag that the chat template has opened for it."""
        return reply.removeprefix("<think>") if self._opens_thinking else reply

    def most_tokens(self, example: Example) -> int:
        """A quick bound on a rendered example's length: no token is shorter than a byte."""
        copies = self._task.template.count("{prompt}") if self._task else 1
        text = unicodedata.normalize("NFKC", example.prompt)
        turns = example.messages.count('"role"')
        own = len(example.messages) if turns > 1 else 0
        return max(1, turns) * self._framing + copies * max(len(text.encode()), len(example.prompt.encode())) + own

    @functools.cached_property
    def markers(self) -> list[str]:
        """The tags with which the chat template frames a prompt, such as `<|im_start|>`. A prompt may name <think>."""
        chat = [{"role": "user", "content": ""}]
        frame = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **FIXED_DATE)
        return [tag for tag in dict.fromkeys(re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", frame)) if "think" not in tag]

    def completion(self, sample: Sample, begun: str = "") -> Completion:
        """What a sample says after the start of a reply that it was given, without its stop token."""
        ids = sample.token_ids if sample.truncated else sample.token_ids[:-1]
        text = self.shown(begun) + self.tokenizer.decode(ids, skip_special_tokens=False)
        return Completion("<think>" + text if self._opens_thinking else text, sample.truncated, tuple(sample.token_ids))

    def reply_ids(self, text: str, begun: str = "") -> tuple[int, ...]:
        """The tokens that the policy would write after a prompt to say `text` and end its turn."""
        text = self.shown(text).removeprefix(self.shown(begun)) if begun else self._lead + self.shown(text)
        return (*self.tokenizer.encode(text, add_special_tokens=False), self._end_of_turn)

    def _reply_frame(self) -> tuple[str, int]:
        """Any space that the chat template puts before a reply, and its last token, which no config need name."""
        prompt, marker, before, after = self._text(Example("", "")), "REPLY", "", ""
        chat = [*self.messages(Example("", "")), {"role": "assistant", "content": marker}]
        with suppress(TemplateError):
            before, _, after = self.tokenizer.apply_chat_template(chat, tokenize=False, **FIXED_DATE).rpartition(marker)
        stops = self.stop_ids | {
            number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        ends = [token for token in self.tokenizer.encode(after, add_special_tokens=False) if before and token in stops]
        lead = before.removeprefix(prompt)
        return lead if lead.isspace() else "", ends[0] if ends else self.tokenizer.eos_token_id

    def messages(self, example: Example) -> list[dict[str, str]]:
        """An example's chat, with the task's system message and template."""
        return chat_of(example, self._task)

    def _text(self, example: Example) -> str:
        thinking = bool(self._task and self._task.thinking)
        try:
            text: str = self.tokenizer.apply_chat_template(
                self.messages(example),
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=thinking,
                **FIXED_DATE,
            )
        except TemplateError as error:
            where = f"for {example.prompt[:60]!r}" if example.prompt else "try task.system: null"
            raise UserError(f"{self._name}: the chat template says {error}; {where}") from None
        return text
