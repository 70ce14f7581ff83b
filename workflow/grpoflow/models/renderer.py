"""The one way from prompts to token ids and from token ids to completions."""

from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from grpoflow.config.settings import StoryTaskConfig
from grpoflow.core.records import Completion, Sample
from grpoflow.errors import UserError
from grpoflow.models.fetch import Pretrained

#: For base models, which have no chat template of their own.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ {'user': 'User: ', 'assistant': 'Assistant: '}.get(message.role, '') }}{{ message.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Renderer:
    """A model's tokenizer, with a task's system message and template."""

    def __init__(self, source: Pretrained, task: StoryTaskConfig) -> None:
        self._task = task
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(source.folder)
            config = AutoConfig.from_pretrained(source.folder).get_text_config()
        except (OSError, ValueError) as error:
            raise UserError(f"model {source.name!r} does not load: {str(error).splitlines()[0]}") from None
        self.tokenizer.chat_template = self.tokenizer.chat_template or PLAIN_TEMPLATE
        self.context: int | None = getattr(config, "max_position_embeddings", None)

        holders = [self.tokenizer, config]
        if (source.folder / "generation_config.json").exists():
            holders.append(GenerationConfig.from_pretrained(source.folder))
        ends = [getattr(holder, "eos_token_id", None) for holder in holders]
        self.stop_ids = frozenset(
            token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])
        )
        try:
            self._opens_thinking = self._text("").rstrip().endswith("<think>")
        except TemplateError as error:
            raise UserError(f"{source.name}: the chat template says {error}; try task.system: null") from None

    def render(self, prompts: Sequence[str]) -> list[tuple[int, ...]]:
        """The token ids that the policy is shown for each prompt."""
        encoded = self.tokenizer([self._text(prompt) for prompt in prompts], add_special_tokens=False)
        return [tuple(ids) for ids in encoded["input_ids"]]

    def completion(self, sample: Sample) -> Completion:
        """What a sample says, without its stop token."""
        ids = sample.token_ids if sample.truncated else sample.token_ids[:-1]
        text = self.tokenizer.decode(ids, skip_special_tokens=False)
        return Completion("<think>" + text if self._opens_thinking else text, sample.truncated)

    def _text(self, prompt: str) -> str:
        messages = [{"role": "user", "content": self._task.instruction(prompt)}]
        if self._task.system:
            messages.insert(0, {"role": "system", "content": self._task.system})
        text: str = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=self._task.thinking
        )
        return text
