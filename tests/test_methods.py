"""Named methods and the user's own: from the study file, through training, to an exported model."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpoflow
from grpoflow.errors import UserError
from grpoflow.study.layers import METHODS
from grpoflow.study.load import load_study
from harness import Project
from stock import Built
from tiny import PROMPTS, WORDS

PAPERS = sorted(METHODS.keys() - {"sft", "distill"})
REWARD = f"""
def right(completions, **_):
    return [float(text.partition(" ")[0] in {WORDS[:8]}) for text in completions]
"""
OWN = """
def above_worst(rewards, **kw):
    return 2 * rewards - rewards.min(axis=1, keepdims=True) - 0.5

def reinforce(logprobs, advantages, **kw):
    return -logprobs * advantages
"""
IDS = torch.tensor([[7, 8, 9, 10, 11, 12]])


def toy(project):
    """An answer is right if it begins with one of 8 words of the model's 34."""
    (project.folder / "r.py").write_text(REWARD)
    (project.folder / "mine.py").write_text(OWN)
    project.task("custom", [{"prompt": prompt} for prompt in PROMPTS], reward=f"{project.folder}/r.py:right")
    return project.edit(train={"max_tokens": 2, "prompts_per_step": 4, "micro_batch_size": 32})


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.jsonl").write_text('{"question": "1 + 1", "answer": "2"}\n')
    (tmp_path / "mine.py").write_text(OWN)

    def load(text):
        (tmp_path / "study.yaml").write_text("model: org/model\ntask: {kind: math, data: sums.jsonl}\n" + text)
        return load_study(tmp_path / "study.yaml")

    return load


@pytest.fixture(scope="module")
def trained(tmp_path_factory, models):
    project = toy(Project(tmp_path_factory.mktemp("methods"), models))
    own = {"advantage": f"{project.folder}/mine.py:above_worst", "loss_type": f"{project.folder}/mine.py:reinforce"}
    arms = {name: {"method": name} for name in PAPERS} | {"own": {"train": own}}
    project.edit(adapter={"kind": "full"}, train={"steps": 8, "save_every": 8}, eval={"every": 8})
    return project.edit(arms=arms).run("train")


@pytest.mark.parametrize("method", [*PAPERS, "own"])
def test_a_tiny_model_learns_under_every_method_but_placebo(trained, method):
    """By chance about a quarter of the answers are right. Every arm begins with the same rollouts."""
    records = trained.records(method)
    first, baselines = ([row["completion"] for row in own[0]["rollouts"]] for own in (records, trained.records()))
    assert first[:32] == baselines
    late = sum(record["figures"]["right"] for record in records[-3:]) / 3
    assert late < 0.4 if method == "placebo" else late > 0.55


@pytest.mark.parametrize("method", PAPERS)
def test_each_method_cites_its_paper_says_where_it_departs_and_has_no_idle_setting(load, method):
    assert re.search(r"arXiv \d{4}\.\d{5}.*Departure", METHODS[method].read_text(), re.S)
    assert not load(f"method: {method}\narms: {{a: {{}}}}").warnings


def test_settings_beside_a_method_win_and_an_arms_method_replaces_the_studys(load):
    a, b, c = load(
        "method: dapo\ntrain: {epsilon_high: 0.5}\n"
        "arms: {a: {}, b: {method: gspo}, c: {method: gspo, train: {minibatches: 4}}}"
    ).arms.values()
    assert (a.train.epsilon_high, a.train.drop_tied, a.reward.overlong) == (0.5, True, 0.5)
    assert (b.train.epsilon_high, b.train.drop_tied, b.reward.overlong) == (4e-4, False, None)
    assert (b.train.minibatches, c.train.minibatches) == (2, 4)


def test_a_file_works_in_place_of_a_name_and_a_placebo_takes_its_baselines_algorithm(load, tmp_path):
    (tmp_path / "wide.yaml").write_text("train: {advantage: rloo, minibatches: 2, epsilon_high: 0.4}")
    wide, control = load("arms: {wide: {method: wide.yaml}, control: {method: placebo}}").arms.values()
    assert (wide.train.estimator, wide.train.epsilon_high) == ("rloo", 0.4)
    assert control.train == wide.train.model_copy(update={"placebo": True})
    (tmp_path / "wide.yaml").write_text("train:\n  minibatchs: 2")
    with pytest.raises(UserError, match=r"wide.yaml:2: train.minibatchs: unknown key; did you mean 'minibatches'"):
        load("arms: {wide: {method: wide.yaml}}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: dappo", "method: 'dappo' is not known; did you mean 'dapo'?"),
        ("method: mine.yaml", "mine.yaml: no such file"),
        ("train: {advantage: rlo}", "did you mean 'rloo'?"),
        ("train: {advantage: mine.py:above_wrost}", "did you mean 'above_worst'?"),
        ("train: {advantage: pass_at_k}", "train.advantage.k: is required"),
        ("train: {advantage: {kind: pass_at_k, k: 8}}", "must be below train.group_size"),
        ("train: {minibatches: 2, iterations: 5}", "cannot be combined with iterations"),
        ("train: {max_refills: 2}", "train.max_refills: does nothing unless train.drop_tied"),
        ("train: {aggregation: sum_then_normalize}", "use train.advantage: gdpo for"),
        ("train: {loss_type: mine.py:reinforce, minibatches: 2, epsilon: 0.1}", "does nothing with loss_type"),
        ("reward: {overlong_share: 0.5}", "does nothing without a weight on overlong"),
        ("method: maxrl\nreward: {overlong: 1}", "maxrl needs rewards between 0 and 1"),
        ("train: {num_generations: 4}", "num_generations is train.group_size here"),
        ("max_completion_length: 4", "max_completion_length is train.max_tokens here"),
        ("adapter: {lora_alpha: 4}", "lora_alpha is adapter.alpha here"),
        ("algorithm: {adv_estimator: rloo}", "adv_estimator is train.advantage here"),
        ("actor_rollout_ref.rollout.n: 4", "n is train.group_size here"),
    ],
)
def test_a_mistake_is_refused_with_its_reason(load, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(text + "\narms: {a: {}}")


def test_check_prints_each_arms_changes_and_tries_the_users_loss(project, cli):
    out = cli("check", toy(project).edit(arms={"dr": {"method": "dr_grpo"}}).config)[1]
    assert "train.advantage: gdpo -> dr_grpo" in out
    assert "train.average_over: tokens -> max_tokens" in out
    (project.folder / "mine.py").write_text(OWN.replace("-logprobs", "-logprobs.detach()"))
    code, _, err = cli("check", project.edit(train={"loss_type": f"{project.folder}/mine.py:reinforce"}).config)
    assert (code, "detached from logprobs" in err) == (2, True)


def test_minibatches_refills_and_retirement_resume_exactly_and_count_their_tokens(project):
    train = {"steps": 8, "group_size": 4, "micro_batch_size": 4, "retire_at": 0.75, "top_p": 0.9, "max_tokens": 3}
    toy(project).edit(method="dapo", train=train, adapter={"dropout": 0.05}, eval={"every": 8}).run()
    whole, records, run = project.adapter(), project.records(), project.store.arm("e0").run(42)
    assert run.retired(6)

    [(dropped, tokens)] = project.sql("SELECT sum(tokens) FILTER (group_dropped), sum(tokens) FROM rollouts")
    assert project.sql("SELECT sum(dropped_tokens) FROM steps") == [(dropped,)]
    assert f"{tokens:,}" in project.report()
    kept = "SELECT count(*) AS sampled, count(*) FILTER (group_dropped IS NOT true) AS kept FROM rollouts GROUP BY step"
    assert project.sql(f"SELECT max(sampled) > 16, max(kept) FROM ({kept})") == [(True, 16)]
    for step, record in enumerate(records):
        assert not run.retired(step) & {row["prompt_id"] for row in record["rollouts"]}

    run.outcome.unlink()
    shutil.rmtree(run.checkpoint(8))
    assert (project.run("train").adapter(), project.records()) == (whole, records)


def test_a_supervised_warm_start_learns_the_answers_resumes_and_starts_another_arm(project):
    toy(project).data.write_text("".join(json.dumps({"prompt": p, "answer": "king"}) + "\n" for p in PROMPTS))
    arms = {"e0": {"method": "sft", "train": {"steps": 12}}, "after": {"init_from": "e0", "train": {"steps": 1}}}
    arms["after"]["train"]["group_size"] = 64
    project.edit(arms=arms, eval={"every": 12}, train={"micro_batch_size": None}).run()
    losses = [record["figures"]["loss"] for record in project.records()]
    assert losses[-1] < losses[0] - 1.5
    [(share,)] = project.sql("SELECT avg((completion = 'king')::int) FROM rollouts WHERE arm = 'after'")
    assert share > 0.1
    assert "<svg" in project.report()

    whole, run = project.adapter(), project.store.arm("e0").run(42)
    run.outcome.unlink()
    shutil.rmtree(run.checkpoint(12))
    assert project.run("train").adapter() == whole


def test_the_supervised_gradient_is_the_cross_entropy_of_the_answers_tokens(project):
    rows = [{"prompt": p, "answer": " ".join(p.split()[: 1 + n % 3])} for n, p in enumerate(PROMPTS)]
    toy(project).data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    built = Built(project.edit(method="sft", train={"max_tokens": 8, "micro_batch_size": 2, "temperature": 0.5})).stir()
    batch = built.first_batch()
    shown = [group.rollouts.trajectories[0] for group in batch.groups]
    assert {row.token_ids[-1] for row in shown} == {built.tokenizer.eos_token_id}
    total = 0
    for row in shown:
        ids = torch.tensor([row.token_ids])
        total += built.model(ids, labels=ids.where(torch.tensor(row.loss_mask), -100)).loss * row.policy_tokens
    expected = torch.autograd.grad(total / sum(row.policy_tokens for row in shown), built.parameters)
    torch.testing.assert_close(built.gradient(batch)[1], list(expected), atol=1e-5, rtol=1e-3)


def test_export_writes_a_model_that_plain_transformers_loads(project, cli, tmp_path):
    result, merged = toy(project).run("train").results / "e0/seed-42", tmp_path / "merged"
    assert cli("export", result, merged)[0] == 0
    assert not (merged / "adapter_config.json").exists()
    found = AutoModelForCausalLM.from_pretrained(merged)(IDS).logits
    torch.testing.assert_close(found, grpoflow.load(result)[0](IDS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(
        found, AutoModelForCausalLM.from_pretrained(project.settings["model"])(IDS).logits, atol=0.1
    )
    assert AutoTokenizer.from_pretrained(merged).chat_template
    assert "is there already" in cli("export", result, merged)[2]


@pytest.mark.parametrize(
    ("adapter", "reason"), [({"position": "prefill"}, "acts on some tokens only"), ({"kind": "loreft"}, "whole blocks")]
)
def test_export_says_why_an_adapter_cannot_be_merged(project, cli, tmp_path, adapter, reason):
    toy(project).edit(adapter=adapter, train={"steps": 0}).run("train")
    code, _, err = cli("export", project.results / "e0/seed-42/final", tmp_path / "merged")
    assert (code, reason in err, (tmp_path / "merged").exists()) == (2, True, False)
