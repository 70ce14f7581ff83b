"""Methods of the user's own: credit by token, options, state, curricula, added trajectories and distillation."""

import json
import math
import re
import runpy
import shutil
from collections import Counter
from itertools import accumulate, chain
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tiny
from grpoflow.algorithms.own import OwnFunctions
from grpoflow.algorithms.trial import try_own_functions
from grpoflow.errors import UserError
from grpoflow.judge import JudgeStopped
from grpoflow.study.load import load_study
from grpoflow.train.learner import Learner
from grpoflow.train.logprobs import LogProbs
from grpoflow.train.run import Scorer
from harness import ROOT, Project
from stock import Built
from test_methods import toy

EXAMPLES = ("spo", "greso", "intuitor", "gigpo", "high_entropy", "kl_cov", "replay")
spo, greso, intuitor, gigpo, high_entropy, kl_cov, replay = (
    SimpleNamespace(**runpy.run_path(str(ROOT / f"config/methods/{name}.py"))) for name in EXAMPLES
)


def write(project, code, **train):
    (project.folder / "m.py").write_text(code)
    return project.edit(train=train)


def plain_logprobs(model, row, temperature=1.0):
    """The whole distribution at each of the policy's places, and the log-probability of each of its tokens."""
    ids, mask = torch.tensor(row.token_ids), torch.tensor(row.loss_mask)[1:]
    whole = (model(ids[None]).logits[0, :-1][mask] / temperature).log_softmax(-1)
    return whole, whole.gather(1, ids[1:][mask, None])[:, 0]


def rows_of(batch):
    return [row for group in batch.groups for row in group.rollouts.trajectories]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, models):
    """Few prompts, so that each comes up several times."""
    project = toy(Project(tmp_path_factory.mktemp("examples"), models))
    project.edit(
        adapter={"kind": "full"}, task={"max_rows": 12}, train={"steps": 8, "save_every": 4}, eval={"every": 8}
    )
    project.edit(arms={name: {"method": f"config/methods/{name}.yaml"} for name in EXAMPLES})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.folder)
        yield project.run("train")


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_is_short_passes_its_trial_and_teaches_a_tiny_model(trained, name, caplog):
    assert len((ROOT / f"config/methods/{name}.py").read_text().splitlines()) < 25
    assert re.search(r"arXiv \d{4}\.\d{5}.*Departure", (ROOT / f"config/methods/{name}.yaml").read_text(), re.S)
    study = trained.store.study
    try_own_functions(study.arms[name], study.code)
    figures = [record["figures"] for record in trained.records(name)]
    if name == "intuitor":  # it never sees the task's reward
        assert figures[-1]["self_certainty"] > 2 * figures[0]["self_certainty"]
    else:
        assert figures[0]["right"] < 0.4 < 0.55 < np.mean([each["right"] for each in figures[-3:]])


@pytest.mark.parametrize("name", ["spo", "greso", "replay"])
def test_a_run_with_state_that_is_cut_short_equals_an_unbroken_one(trained, name):
    run, whole = trained.store.arm(name).run(42), trained.records(name)
    weights = run.weights_digest(8)
    run.outcome.unlink()
    shutil.rmtree(run.checkpoint(8))
    trained.stage("train", name, 42)
    assert (run.weights_digest(8), trained.records(name)) == (weights, whole)


def test_replayed_answers_are_learned_from_and_are_in_no_figure_of_the_policy(trained):
    records = trained.records("replay")
    assert [len(record["rollouts"]) for record in records] == [32] * 8
    assert (records[0]["figures"]["added_trajectories"], records[-1]["figures"]["added_trajectories"]) == (0, 8)
    for record in records:
        assert record["figures"]["right"] == pytest.approx(np.mean([row["right"] for row in record["rollouts"]]))
        assert record["figures"]["logprob_gap"] < 1e-4
    assert any(record["figures"]["clip_ratio"] for record in records)


def test_spo_against_its_formula():
    state, first, second = {}, np.array([[1.0, 0], [1, 1]]), np.array([[1.0, 1], [0, 0]])
    spo.advantage(first, ["a", "b"], state, 0.875)
    assert state == {"a": (4.0, 4.0), "b": (8.0, 0.0)}
    gains = np.array([[0.5, 0.5], [-1, -1]])
    expected = (gains + 0.25) / math.sqrt(0.75)
    np.testing.assert_allclose(spo.advantage(second, ["a", "b"], state, 0.875), expected, atol=1e-3)
    assert state == {"a": (4.5, 3.5), "b": (7.0, 1.0)}


def test_greso_skips_a_prompt_by_how_long_it_has_been_tied():
    kinds = {"new": [], "mixed": [[1, 1], [0, 1]], "once": [[0, 1], [0, 0]], "thrice": [[1, 1]] * 3}
    history = {f"{kind} {number}": own for kind, own in kinds.items() for number in range(4000)}
    chosen = greso.choose(list(history), 4000, history, np.random.default_rng(0), 0.5)
    counts = Counter(name.split()[0] for name in chosen)
    assert [counts[kind] / 4000 for kind in kinds] == pytest.approx(np.array([1, 1, 0.5, 0.125]) / 2.625, abs=0.02)


def test_gigpo_against_its_formula():
    def turn(start, end, observation, reward):
        return SimpleNamespace(start=start, end=end, observation=observation, reward=reward)

    turns = [[[turn(0, 1, "hall", 0), turn(1, 3, "door", 1)], [turn(0, 2, "hall", 0), turn(2, 3, "pit", 0)]]]
    found = gigpo.advantage(np.array([[1.0, 0]]), turns, np.ones((1, 2, 3), bool), 0.5, 2.0)
    # The returns from the hall are 0.5 and 0. The door and the pit are each seen once, and so add nothing.
    assert found.tolist() == [[[1.0, 0.5, 0.5], [-1.0, -1.0, -0.5]]]


def test_the_two_losses_against_their_formulas():
    old, advantages = -torch.tensor([[0.1, 3.0], [1.0, 4.0]]), torch.tensor([[2.0], [-1.0]])
    new, entropy = old + torch.tensor([[0.5, 0.0], [0.1, -0.5]]), torch.tensor([[3.0, 0.1], [0.2, 2.0]])
    found = high_entropy.loss(new, old, advantages, entropy, entropy.flatten(), 0.5)
    assert found.mean() == pytest.approx((-2 * 1.28 + 0.8) / 2)
    # The covariances are 2.89, -1.46, -1.54 and 2.96, so only the last token is held back.
    found = kl_cov.loss(new, old, advantages, old.flatten(), advantages.expand(2, 2).flatten(), 0.25, 3.0)
    torch.testing.assert_close(found, -advantages * (new - old).exp() + torch.tensor([[0, 0], [0, 1.5]]))


def test_replay_keeps_the_latest_right_answers_of_each_prompt():
    state, rows = {}, [{"prompt_id": "a", "reward": reward, "n": n} for n, reward in enumerate([1, 0, 1, None, 1])]
    found = replay.replay(["a", "b"], rows, state, np.random.default_rng(0), 5, 2)
    assert [sorted(row["n"] for row in own) for own in found] == [[2, 4], []]


SEEN = """
def advantage(token_ids, logprobs, entropy, certainty, mask, texts, prompts, prompt_ids, columns, state, **kw):
    state.update(logprobs=logprobs[mask], entropy=entropy[mask], certainty=certainty[mask], kw=list(kw))
    state.update(texts=texts, prompts=prompts, prompt_ids=prompt_ids, columns=columns)
    return (token_ids % 3 - 1.0) / mask
"""


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("loss", ["dapo", "m.py:loss"])
def test_an_advantage_sees_each_token_and_its_values_reach_the_gradient(moon, loss):
    moon.task("math", [{"prompt": each, "answer": "1", "level": len(each)} for each in tiny.PROMPTS])
    code = f"{SEEN}def loss(logprobs, advantages):\n    return -advantages * logprobs"
    built = Built(write(moon, code, advantage="m.py:advantage", loss_type=loss, temperature=0.7)).stir()
    batch, total, wholes, chosen = built.first_batch(), 0, [], []
    for row in rows_of(batch):
        whole, own = plain_logprobs(built.model, row, 0.7)
        total -= (own * (torch.tensor(row.token_ids)[torch.tensor(row.loss_mask)] % 3 - 1)).sum()
        wholes, chosen = [*wholes, whole.detach()], [*chosen, own.detach()]
    whole, seen = torch.cat(wholes), built.learner._own.memory.state
    expected = torch.autograd.grad(total / len(whole), built.parameters)
    torch.testing.assert_close(built.gradient(batch)[1], list(expected), atol=1e-5, rtol=1e-3)
    np.testing.assert_allclose(seen["logprobs"], torch.cat(chosen), atol=1e-4)
    np.testing.assert_allclose(seen["entropy"], -(whole.exp() * whole).sum(1), atol=1e-4)
    np.testing.assert_allclose(seen["certainty"], -(whole.exp() * whole.shape[1]).log().mean(1), atol=1e-4)
    assert seen["columns"]["level"] == list(map(len, seen["prompts"]))
    assert seen["texts"] == [[said.text for said in group.rollouts.group.completions] for group in batch.groups]
    assert "turns" not in seen["kw"]


def test_an_advantage_sees_each_turn_with_its_weighted_reward(game):
    code = """def f(rewards, turns, lengths, state):
    state["turns"] = [[vars(turn) for turn in episode] for group in turns for episode in group]
    return rewards"""
    write(game.edit(task={"weights": {"moons": 5.0}}), code, advantage="m.py:f", group_size=16, steps=1).run("train")
    own = OwnFunctions(game.store.study.arms["e0"], 42, {})
    own.load(game.store.arm("e0").run(42).trainer_state(1))
    [record] = game.records()
    assert record["figures"]["reward"] > 0
    for seen, row in zip(own.memory.state["turns"], record["rollouts"], strict=True):
        played, ends = row["episode_turns"], list(accumulate(turn["tokens"] for turn in row["episode_turns"]))
        shown = [played[0]["opening"], *(turn["observation"] for turn in played)]
        assert seen == [
            {"start": end - turn["tokens"], "end": end, "observation": before, "text": turn["completion"]}
            | {"reward": 5 * turn["reward"]}
            for turn, end, before in zip(played, ends, shown, strict=False)
        ]


def test_episodes_are_credited_by_turn_and_replayed(game):
    adding = {"kind": "config/methods/replay.py:replay", "count": 2, "keep": 2}
    game.edit(method="config/methods/gigpo.yaml", task={"problems": 6}, train={"add_trajectories": adding}).run("train")
    assert game.records()[-1]["figures"]["added_trajectories"] > 0
    assert game.outcome()["status"] == "finished"


def test_a_loss_gets_the_whole_batchs_figures_in_every_micro_batch(moon):
    code = """def loss(logprobs, entropy, mask, batch_entropy, batch_advantages, log_metric):
    log_metric("count", len(batch_advantages))
    log_metric("found", (entropy[mask.bool()][:, None] - batch_entropy).abs().amin(1).max() < 1e-4)
    return -logprobs"""
    [record] = write(moon, code, loss_type="m.py:loss", steps=1, micro_batch_size=4).run("train").records()
    assert (record["figures"]["count"], record["figures"]["found"]) == (32 * record["figures"]["tokens"], 1)


def test_a_method_that_names_nothing_costs_no_further_pass(moon, monkeypatch):
    passes, forward = [], LogProbs.forward
    monkeypatch.setattr(LogProbs, "forward", lambda *args, **kw: passes.append(1) or forward(*args, **kw))
    write(moon, "def f(rewards, **kw):\n    return rewards + 1", advantage="m.py:f", steps=2, micro_batch_size=32)
    moon.run("train")
    assert len(passes) == 2
    assert not list(moon.results.rglob("method.pickle"))


COUNTING = """
def choose(prompt_ids, count, history, state, log_metric, step):
    state["calls"] = state.get("calls", 0) + 1
    log_metric("calls", state["calls"])
    log_metric("groups", sum(map(len, history.values())))
    return prompt_ids[:count]

def reward(completions, state, word):
    state["scored"] = state.get("scored", 0) + 1
    return [text.split().count(word) + state["scored"] for text in completions]
"""


def test_a_step_that_is_stopped_halfway_leaves_no_trace_in_the_state(moon, monkeypatch):
    write(moon, COUNTING, curriculum="m.py:choose", save_every=4).edit(eval={"every": 4})
    moon.edit(task={"reward": {"kind": "m.py:reward", "word": "moon"}})
    score = Scorer.score

    def stop_at_three(self, groups, step):
        scores = score(self, groups, step)
        if step == 3:
            raise JudgeStopped("no money")
        return scores

    monkeypatch.setattr(Scorer, "score", stop_at_three)
    with pytest.raises(JudgeStopped):
        moon.run("train")
    monkeypatch.setattr(Scorer, "score", score)
    records = moon.run("train").records()
    assert [(each["figures"]["calls"], each["figures"]["groups"]) for each in records] == [
        (n + 1, 2 * n) for n in range(4)
    ]
    assert [min(row["reward"] for row in each["rollouts"]) for each in records] == [1, 2, 3, 4]
    assert len({row["prompt_id"] for each in records for row in each["rollouts"]}) == 2


def test_an_advantage_is_called_once_however_often_its_batch_is_refilled(moon):
    code = "def f(rewards, state, log_metric):\n    state['n'] = state.get('n', 0) + 1\n"
    code += "    log_metric('n', state['n'])\n    return rewards"
    records = write(moon, code, advantage="m.py:f", drop_tied=True, max_refills=30, group_size=2).run("train").records()
    assert [each["figures"]["n"] for each in records] == [1, 2, 3, 4]
    assert max(len(each["rollouts"]) for each in records) > 4


def test_options_are_swept_measured_alike_and_plotted_with_what_was_logged(moon):
    code = "def f(rewards, log_metric, scale=1):\n"
    code += "    log_metric('my scale', scale * rewards.mean())\n    return scale * rewards\n"
    code += "def count(completions, word='cat'):\n    return [text.split().count(word) for text in completions]\n"
    code += "def has(completions, word):\n    return [word in text for text in completions]"
    write(moon, code, advantage="m.py:f", steps=2).edit(task={"reward": "m.py:count"})
    arms = {"e0": {"sweep": {"train.advantage.scale": [0.5, 2, 40]}}, "dog": {"task": {"reward": {"word": "dog"}}}}
    page = moon.edit(arms=arms, eval={"samples": 2, "metrics": {"kind": "m.py:has", "word": "the"}}).run().report()
    assert moon.sql("SELECT DISTINCT advantage / reward FROM rollouts WHERE arm = 'e0-scale-40' AND reward") == [(40,)]
    for table, word in (("rollouts", "dog"), ("samples", "cat")):
        for text, count in moon.sql(f"SELECT completion, count FROM {table} WHERE arm = 'dog'"):
            assert count == text.split().count(word)
    assert moon.sql("SELECT bool_and(has = contains(completion, 'the')::INTEGER) FROM samples") == [(True,)]
    assert "my scale, in training" in page
    svg = next((moon.results / "report").rglob("sweep-e0*.svg")).read_text()
    low, middle, high = (float(re.search(rf'translate\(([\d.]+),16\)"[^>]*>{x}<', svg)[1]) for x in (0.5, 2, 40))
    assert (middle - low) / (high - low) == pytest.approx(math.log(4) / math.log(80), abs=0.02)


def test_every_option_is_in_the_key_and_the_files_place_is_not(moon):
    write(moon, "def f(**kw): ...")
    shutil.copy(moon.folder / "m.py", moon.folder / "n.py")

    def key(file, **options):
        arms = {
            "e0": {"task": {"reward": {"kind": f"{file}:f", **options}}},
            **{
                name: {"train": {name: {"kind": f"{file}:f", **options}}}
                for name in ("advantage", "loss_type", "curriculum")
            },
        }
        moon.settings["arms"] = arms
        store = moon.edit().store
        return [store.arm(name).run(42).spec.key for name in arms]

    found = [key("m.py"), *(key("m.py", x=value) for value in (1, 2, None, {}, {"a": 1}))]
    assert len(set(chain(*found))) == 24
    assert key("n.py", x=1) == found[1]


def test_answers_from_the_data_join_their_groups_and_pull_the_policy(moon):
    moon.task("custom", [{"prompt": each, "answer": "moon moon"} for each in tiny.PROMPTS], reward="r.py:moon")
    code = "def add(columns):\n    return [[text] for text in columns['answer']]\n"
    code += "def f(added):\n    return added * 1.0"
    built = Built(write(moon, code, add_trajectories="m.py:add", advantage="m.py:f", group_size=2)).stir()
    batch = built.first_batch()
    assert [group.score.channels["moon"][-1] for group in batch.groups] == [2, 2]
    total = -sum(plain_logprobs(built.model, row)[1].sum() for row in rows_of(batch) if row.added)
    expected = torch.autograd.grad(total / sum(row.policy_tokens for row in rows_of(batch)), built.parameters)
    torch.testing.assert_close(built.gradient(batch)[1], list(expected), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("train", "body", "message"),
    [
        ({"curriculum": "m.py:f"}, "prompt_ids[:1] * 2", "not 2 different of prompt_ids"),
        ({"curriculum": "m.py:f"}, "['x', 'y']", "not 2 different of prompt_ids"),
        ({"curriculum": "m.py:f", "max_lag": 1}, "0", "cannot be combined with a curriculum"),
        ({"curriculum": "choose"}, "0", "train.curriculum.kind: should be file.py:function"),
        ({"add_trajectories": "m.py:f"}, "['a', 'b']", "not a list of completions"),
        ({"add_trajectories": "m.py:f"}, "[[3], []]", "added 3, not a text"),
        ({"add_trajectories": "m.py:f"}, "[[{'token_ids': [99]}], []]", "only ids from 0 to 33"),
        ({"add_trajectories": "m.py:f"}, "[[{'text': 'cat', 'logprobs': [-1]}], []]", "each of its 2 tokens"),
        ({"add_trajectories": "m.py:f"}, "state.update(a=object()) or [[], []]", "`state` cannot be saved"),
        ({"advantage": {"kind": "m.py:f", "alhpa": 1}}, "0", "takes no option 'alhpa'; did you mean 'alpha'"),
        ({"advantage": {"kind": "m.py:f", "step": 1}}, "0", "already gets a keyword 'step'"),
        ({"advantage": {"kind": "grpo", "alpha": 1}}, "0", "train.advantage.alpha: does nothing with grpo"),
        ({"loss_type": {"kind": "dapo", "alpha": 1}}, "0", "train.loss_type.alpha: does nothing with dapo"),
        ({"loss_type": 3}, "0", "train.loss_type: 3 is not known"),
    ],
)
def test_a_mistake_is_named(moon, train, body, message):
    write(moon, f"def f(prompt_ids, state, alpha=0):\n    return {body}", **train)

    def check_and_begin():
        study = load_study(moon.config)
        try_own_functions(study.arms["e0"], study.code)
        Built(moon).first_batch()

    with pytest.raises(UserError, match=re.escape(message)):
        check_and_begin()


def test_a_checkpoint_cannot_run_code_through_the_state(moon, tmp_path):
    (tmp_path / "method.pickle").write_bytes(b"cbuiltins\nprint\n(S'ran'\ntR.")
    with pytest.raises(Exception, match=r"builtins\.print"):
        OwnFunctions(moon.store.study.arms["e0"], 0, {}).load(tmp_path)


@pytest.fixture
def student(moon, tmp_path):
    """The teacher is another model, twice as wide."""
    teacher = tiny.make_policy(tmp_path / "teacher", head_dim=16)
    return moon.edit(method="distill", teacher={"model": str(teacher)}, adapter={"kind": "full"})


@pytest.mark.parametrize("advantage", ["none", "dr_grpo"])
def test_distillation_has_the_gradient_of_the_reverse_kl_alone_or_beside_a_reward(student, advantage):
    built = Built(student.edit(train={"advantage": advantage, "beta": 0.5})).stir()
    batch, teacher, total = built.first_batch(), built.run.policy.reference.teacher, 0
    for row, reward in zip(rows_of(batch), np.concatenate([group.advantages for group in batch.groups]), strict=True):
        ours, theirs = (plain_logprobs(model, row)[1] for model in (built.model, teacher))
        total -= (ours * (reward + 0.5 * (theirs - ours).detach())).sum()
    assert any(group.advantages.any() for group in batch.groups) == (advantage != "none")
    expected = torch.autograd.grad(total / sum(row.policy_tokens for row in rows_of(batch)), built.parameters)
    torch.testing.assert_close(built.gradient(batch)[1], list(expected), atol=1e-5, rtol=1e-3)


def test_a_student_nears_its_teacher_and_is_not_said_to_be_tied(student):
    (student.folder / "r.py").write_text("def moon(completions):\n    return [0] * len(completions)")
    student.edit(train={"steps": 12, "save_every": 12, "learning_rate": 0.003}, eval={"every": 12, "samples": 2}).run()
    divergence = [record["figures"]["kl"] for record in student.records()]
    assert np.mean(divergence[-3:]) < 0.8 * np.mean(divergence[:3])
    assert student.sql("SELECT diagnosis FROM runs") == [(None,)]


def test_a_missing_teacher_and_another_tokenizer_are_refused_before_a_model_loads(student, tmp_path, monkeypatch):
    monkeypatch.setattr(Learner, "__init__", None)
    words = json.loads((path := tmp_path / "teacher/tokenizer.json").read_text())
    vocabulary = words["model"]["vocab"]
    vocabulary["cat"], vocabulary["dog"] = vocabulary["dog"], vocabulary["cat"]
    path.write_text(json.dumps(words))
    with pytest.raises(UserError, match=r"another tokenizer than .*: 2 of its 3. tokens, such as 'cat'"):
        student.run("train")
    with pytest.raises(UserError, match=r"distill sets train\.advantage: none leaves nothing to learn from"):
        load_study(student.edit(teacher=None).config)
    with pytest.raises(UserError, match=re.escape("a pretrained model is {model: org/big}")):
        load_study(student.edit(teacher="org/big").config)
