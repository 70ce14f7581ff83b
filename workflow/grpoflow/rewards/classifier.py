"""A sequence-classification model as a reward."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpoflow.core.records import Completion, Example, Floats
from grpoflow.errors import UserError, suggest
from grpoflow.models import loading
from grpoflow.models.chats import FIXED_DATE, chat_of
from grpoflow.models.fetch import Pretrained
from grpoflow.planning.shared import Shared
from grpoflow.rewards.functions import Rows
from grpoflow.study.setups import Setup

_BATCH_SIZE = 16


class RewardModel:
    """The reward is the model's one logit, or with a `label` that label's probability."""

    def __init__(self, source: Pretrained, label: str | None, setup: Setup, shared: Shared) -> None:
        self._name, self._task = source.name, setup.task
        options = {"trust_remote_code": setup.loading.trust_remote_code}
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(source.folder, padding_side="right", **options)
            model, report = shared.once(
                ("reward model", source),
                lambda: AutoModelForSequenceClassification.from_pretrained(
                    source.folder, dtype=loading.dtype(setup.loading.dtype), output_loading_info=True, **options
                ),
            )
        except (OSError, ValueError, ImportError) as error:
            raise source.load_error(error) from None
        if missing := sorted(report["missing_keys"]):  # transformers would score with random weights in their place
            raise UserError(f"task.reward: {self._name} is not a trained sequence classifier: it has no {missing[0]}")
        self._model, self._label = model.to(loading.device()).eval(), self._label_index(model.config, label)
        # A decoder scores the last token before the padding, which its config must therefore name.
        config = model.config.get_text_config()
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        config.pad_token_id = self._tokenizer.pad_token_id
        self._limit = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 2**31)

    @torch.no_grad()
    def __call__(self, rows: Rows, step: int | None, log_metric: Callable[[str, float], None]) -> Floats:
        """Each row's reward. Rows of similar length share a batch."""
        encoded = [self._encode(*row) for row in rows]
        order = np.argsort([len(row["input_ids"]) for row in encoded], kind="stable")
        rewards = np.empty(len(rows))
        for first in range(0, len(rows), _BATCH_SIZE):
            chosen = order[first : first + _BATCH_SIZE]
            batch = self._tokenizer.pad([encoded[row] for row in chosen], return_tensors="pt").to(self._model.device)
            logits = self._model(**batch).logits.double().cpu()
            rewards[chosen] = (logits[:, 0] if self._label is None else self._probabilities(logits)).numpy()
        if not np.isfinite(rewards).all():
            raise UserError(f"task.reward: {self._name} gave a score that is not finite; try train.dtype: float32")
        return rewards

    def _encode(self, example: Example, completion: Completion) -> Any:
        """The conversation in the model's chat template, or, if it has none, the prompt and the answer as a pair."""
        if self._tokenizer.chat_template:
            turns = completion.episode and completion.episode.messages
            chat = [*chat_of(example, self._task), *(turns or [{"role": "assistant", "content": completion.answer}])]
            encoded = self._tokenizer(
                self._tokenizer.apply_chat_template(chat, tokenize=False, **FIXED_DATE), add_special_tokens=False
            )
        else:
            encoded = self._tokenizer(example.prompt, completion.answer)
        if len(encoded["input_ids"]) > self._limit:
            size = f"row {example.id} with its completion has {len(encoded['input_ids'])}"
            advice = "lower task.max_prompt_tokens or train.max_tokens"
            raise UserError(f"task.reward: {self._name} reads at most {self._limit} tokens, and {size}; {advice}")
        return encoded

    def _probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        independent = logits.shape[1] == 1 or self._model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(dim=1))[:, self._label]

    def _label_index(self, config: Any, label: str | None) -> int | None:
        labels = {name: int(index) for index, name in config.id2label.items()}
        if label in labels or (label is None and len(labels) == 1):
            return labels.get(label)
        cause = f"has no label {label!r}" if label else f"has {len(labels)} labels, so name one as {self._name}#LABEL"
        raise UserError(f"task.reward: {self._name} {cause}; {suggest(label or '', labels)}")
