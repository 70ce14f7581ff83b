"""Both arms of a contrast get one measure, whatever they train on."""

import html
import json
from pathlib import Path

import pytest

from grpoflow.errors import UserError
from grpoflow.store.identity import Specs
from grpoflow.study.load import load_study
from grpoflow.study.setups import Setup
from tiny import PROMPTS

CODE = """
def size(completions, **_):
    return [len(text.split()) for text in completions]

def one(completions, **_):
    return [1.0] * len(completions)
"""
#: Each would raise the arm's reward, or change its samples, with no learning at all.
TRAINING = {
    "bonus": {"task": {"reward": {"r.py:one": 1.0}}},
    "tripled": {"task": {"reward": {"r.py:size": 3.0}}},
    "other_code": {"task": {"reward": "other.py:size"}},
    "longer": {"train": {"max_tokens": 12}},
    "colder": {"train": {"temperature": 0.2, "top_p": 0.5, "top_k": 3}},
    "prompted": {"task": {"system": "moon moon", "template": "the king {prompt}"}},
    "other_data": {"task": {"data": "other.jsonl", "test_share": 0.3}},
    "other_kind": {"task": {"kind": "story", "data": "other.jsonl", "system": None, "template": "{prompt}"}},
    "untrained": {"train": {"steps": 0, "max_tokens": 12}, "task": {"reward": {"r.py:one": 1.0}}},
}


@pytest.fixture
def study(moon):
    Path("r.py").write_text(CODE)
    Path("other.py").write_text(CODE.replace("len(text.split())", "99"))
    Path("other.jsonl").write_text("".join(json.dumps({"prompt": f"{text} night"}) + "\n" for text in PROMPTS))
    moon.write_prompts(PROMPTS)
    moon.settings["task"]["reward"] = {"r.py:size": 1.0}
    train = {"steps": 1, "learning_rate": 1e-12, "group_size": 2, "max_tokens": 4}
    return moon.edit(train=train, eval={"prompts": 1, "test_prompts": None, "samples": 2})


def measures(study):
    """For each arm, the keys of the untrained model's test samples and of their scores."""
    loaded, found = load_study(study.config), {}
    for name, arm in loaded.arms.items():
        specs, setup = Specs(loaded, str), Setup.measuring(arm)
        samples = specs.samples(arm, setup, arm.engine.resolved(False), "test", specs.data(setup).key, {}).key
        found[name] = (samples, specs.scores(samples, setup.scorers[""]).key)
    return found


def test_arms_whose_weights_never_move_never_beat_each_other(study):
    arms = {name: arm for name, arm in TRAINING.items() if name != "other_kind"}
    study.edit(seeds=[1, 2, 3], arms=arms, resources={"runs_per_job": 30, "threads": 2}).share(
        "train", "sample", "score"
    )
    study.stage("database")
    verdicts = dict(study.sql("SELECT arm, verdict FROM contrasts WHERE verdict IS NOT NULL"))
    assert verdicts.pop("untrained") == "open"  # the untrained model is sampled once, with other random numbers
    assert verdicts == dict.fromkeys(arms.keys() - {"untrained"}, "same")
    assert "prompted is measured with another task.system and task.template than it trained with" in study.report()


def test_no_training_setting_reaches_the_measure(study, models):
    judged = {"judge": {"kind": "api", "model": "lenient", "api_key_env": None}, "embedder": str(models["policy"])}
    study.edit(arms=TRAINING)
    assert len({samples for samples, _ in measures(study).values()}) == 1
    del study.settings["arms"]["other_kind"]
    assert len(set(measures(study.edit()).values())) == 1
    study.task("story", [{"prompt": text} for text in PROMPTS])
    study.settings["arms"] = {"e0": {}, "judged": judged, "gated": {"task": {"min_words": 1}}}
    assert len(set(measures(study.edit()).values())) == 1


def test_what_compared_arms_agree_on_is_kept(study):
    alone = measures(study)["e0"]
    other = {"task": {"data": "other.jsonl"}, "train": {"temperature": 0.5}}
    pairs = [{"arm": "e1", "baseline": "e0"}, {"arm": "b", "baseline": "a"}]
    study.edit(arms={"e1": TRAINING["bonus"], "a": other, "b": other | {"method": "rloo"}}, contrasts=pairs)
    found, arms = measures(study), study.store.study.arms
    assert alone == found["e0"] == found["e1"] != found["a"] == found["b"]
    assert (arms["b"].eval.task.data, arms["b"].eval.temperature) == (["other.jsonl"], 0.5)


def test_the_deciding_metrics_are_measured_in_both_arms(study):
    study.edit(arms={"e1": TRAINING["bonus"] | {"reward": {"quality": 1.0}}}, comparison={"metric": "one"})
    assert len(set(measures(study).values())) == 1
    assert {"one", "quality"} <= Setup.measuring(study.store.study.arms["e0"]).metrics


def test_an_arm_that_is_meant_to_be_sampled_differently_says_so_and_so_does_its_verdict(study):
    arms = {
        "long": {"eval": {"max_tokens": 12}},
        "told": {"eval": {"task": {"system": "moon"}}},
        "prompted": {"train": {"steps": 0}, "task": {"system": "king"}},
    }
    page = html.unescape(study.edit(arms=arms).run().report())
    for remark in (
        "eval.max_tokens is 12 against 4",
        'eval.task.system is "moon" against unset',
        'is "king" against unset',
    ):
        assert remark in page
    assert (
        dict(study.sql("SELECT arm, max(tokens) FROM test_samples GROUP BY arm")).items()
        >= {"e0": 4, "long": 12}.items()
    )


def test_a_wrong_setting_of_eval_task_is_named_where_it_stands(study):
    with pytest.raises(UserError, match=r"config\.yaml:\d+: arms\.e1\.eval\.task\.sistem: .*'system'"):
        load_study(study.edit(arms={"e1": {"eval": {"task": {"sistem": "moon"}}}}).config)


def test_test_prompts_that_an_arm_or_its_parent_trained_on_are_left_out_and_counted(study, cli):
    tested = study.splits().examples["test"]
    rows = [{"prompt": each.prompt.upper(), "split": "train"} for each in tested[:2]]
    rows += [{"prompt": f"the {split}", "split": split} for split in ("validation", "test")]
    Path("leaky.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    study.edit(arms={"leaky": {"task": {"data": "leaky.jsonl"}}, "child": {"init_from": "leaky"}, "clean": {}})
    assert (
        f"2 of the {len(tested)} prompts of the test split are also in the training data of leaky, child"
        in cli("check", study.config)[1]
    )
    found = study.run().sql(
        "SELECT arm, prompts, trained_prompts FROM contrasts WHERE verdict IS NOT NULL ORDER BY arm"
    )
    assert found == [("child", len(tested) - 2, 2), ("clean", len(tested), 0), ("leaky", len(tested) - 2, 2)]
    assert "2 test prompts that an arm trained on are left out of both arms" in study.report()
