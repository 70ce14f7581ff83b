"""Episodes with a policy that says what a test tells it to, in a tokenizer that can spell anything."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from grpoflow.core.records import Sample, WeightsVersion
from grpoflow.judge import Caller
from grpoflow.models.fetch import fetch
from grpoflow.models.renderer import Renderer
from grpoflow.pipeline.screening import entries_of
from grpoflow.planning.shared import Shared
from grpoflow.rollouts.sampler import Draw, Sampler, draw
from grpoflow.scoring import build_task

END = "<|end|>"
_TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n@<|end|>\n{% endfor %}"
_ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_OFFER = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
_CALLS = "{{ m.content }}{% for c in m.tool_calls or [] %}#{% endfor %}"
TEMPLATES = {
    "ignores tools": _TURNS.replace("@", "{{ m.content }}") + _ASK,
    "strips thinking": _TURNS.replace("@", "{{ m.content.split('</think>')[-1] }}") + _ASK,
    "tagged": _OFFER
    + _TURNS.replace("@", _CALLS.replace("#", "<tool_call>{{ c.function | tojson }}</tool_call>"))
    + _ASK,
    "bare": _OFFER + _TURNS.replace("@", _CALLS.replace("#", "{{ c.function | tojson }}")) + _ASK,
    "unreadable": _OFFER + _TURNS.replace("@", _CALLS.replace("#", "<function={{ c.function.name }}>")) + _ASK,
}


def make_speller(folder, template):
    """A model's folder without weights. Each byte is a token, and so is "ab"."""
    vocabulary = {token: index for index, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    made = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, extra_special_tokens=["<|start|>"])
    made.chat_template = TEMPLATES[template]
    made.save_pretrained(folder)
    AutoConfig.for_model("llama", eos_token_id=made.eos_token_id, max_position_embeddings=4096).save_pretrained(folder)
    return folder


class Script:
    """An engine. `says` is a list of turns, or a function of the text so far. A turn may be a list of tokens."""

    def __init__(self, tokenizer, says):
        self._tokenizer, self._says, self.batches = tokenizer, says, []

    def generate(self, requests, policy, sampling):
        self.batches.append([self._tokenizer.decode(request.prompt_ids) for request in requests])
        for index, (request, seen) in enumerate(zip(requests, self.batches[-1], strict=True)):
            turn = request.past or 0
            said = self._says(seen) if callable(self._says) else self._says[min(turn, len(self._says) - 1)]
            ids = self._tokenizer.encode(said) if isinstance(said, str) else self._tokenizer.convert_tokens_to_ids(said)
            ids = [*ids, self._tokenizer.eos_token_id][: sampling.max_tokens]
            yield Sample(index, ids, [-1.0] * len(ids), ids[-1] not in sampling.stop_ids, past=turn + 1)

    def rest(self):
        pass


class Table:
    """Plays a study's first problems, and keeps the groups, their scores and what the policy was shown."""

    def __init__(self, project):
        self.project = project

    def write(self, source, name="game.py"):
        (self.project.folder / name).write_text(source)
        return self

    def play(self, says, chat="ignores tools", problems=1, size=2, timeout=60, **task):
        project, model = self.project, make_speller(self.project.folder / "speller", chat)
        project.settings["task"] = {"kind": "env", "max_turn_tokens": 300} | task
        resources, train = {"env_timeout": timeout}, {"group_size": size}
        store = project.edit(model=str(model), resources=resources, train=train).store
        arm, setup = store.study.arms["e0"], store.arm("e0").setup
        examples = [entry.example for entry in entries_of(store, setup)][:problems]
        renderer = Renderer(fetch(arm.model), arm.task)
        self.tokenizer, self.engine = renderer.tokenizer, Script(renderer.tokenizer, says)
        with Shared() as shared:
            sampler = Sampler.of(store.study, setup, renderer, size, arm.train, arm.engine.batch_size, shared)
            sampler.engine = self.engine
            self.groups = draw([Draw(sampler, examples, WeightsVersion(0), ("test",))])[0].groups()
            task = build_task(store, setup, None, Caller("score"), shared, arm.train.steps)
            self.scores = task.score([each.group for each in self.groups], 1)
        self.trajectory, self.completion = self.groups[0].trajectories[0], self.groups[0].group.completions[0]
        self.episode, self.text = self.completion.episode, self.tokenizer.decode(self.trajectory.token_ids)
        return self
