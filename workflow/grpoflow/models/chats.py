"""An example as the messages that the policy is shown. Imports no transformers."""

import json
from datetime import datetime

from grpoflow.config.tasks import TaskConfig
from grpoflow.core.records import Example

#: Passed to every chat template. Some, such as Llama 3.2's, write today's date into the prompt, which would change a
#: study's prompts overnight. This is the date that Llama's templates fall back to.
FIXED_DATE = {"strftime_now": datetime(2024, 7, 26).strftime}


def chat_of(example: Example, task: TaskConfig | None) -> list[dict[str, str]]:
    """An example's chat up to its last user turn, with the task's system message and template."""
    chat: list[dict[str, str]] = json.loads(example.messages or "[]") or [{"role": "user", "content": example.prompt}]
    chat = chat[:-1] if example.begun else chat
    if task:
        chat[-1]["content"] = task.instruction(chat[-1]["content"], bool(example.messages))
        if task.system and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": task.system})
    return chat
