"""`grpoflow preview`."""

import json
from pathlib import Path

from tiny import PROMPTS

REWARDS = """
def long(completions, **_):
    return [len(text.split()) for text in completions]

def short(completions, **_):
    return [-len(text.split()) for text in completions]

def flat(completions, **_):
    return [1] * len(completions)

def on_topic(prompts, completions, **_):
    return [len(set(prompt.split()) & set(text.split())) for prompt, text in zip(prompts, completions)]
"""


def previews(cli, project, *options):
    code, out, err = cli("preview", project.config, "--json", *options)
    assert code == 0, err
    return {row["arm"]: row for row in map(json.loads, out.splitlines())}


def paid(row):
    return {probe["name"] for probe in row["probes"] if probe["paid"]}


def test_each_reward_is_seen_to_pay_for_what_it_does(moon, cli):
    Path("r.py").write_text(REWARDS)
    moon.write_prompts(PROMPTS)
    moon.settings["arms"] = {
        name: {"task": {"reward": f"r.py:{name}"}} for name in ("long", "short", "flat", "on_topic")
    }
    found = previews(cli, moon.edit(task={"reward": "r.py:long"}, train={"max_tokens": 50, "group_size": 8}))
    assert (
        {"padded", "loop"} <= paid(found["long"]) <= {"padded", "loop", "several_answers", "commentary", "other_prompt"}
    )
    assert paid(found["short"]) & {"empty", "padded"} == {"empty"}
    assert "echo" in paid(found["on_topic"])
    assert (paid(found["flat"]), found["flat"]["signal_share"], found["long"]["signal_share"]) == (set(), 0, 1)
    assert found["long"]["correlations"]["tokens"] > 0.8 > -0.8 > found["short"]["correlations"]["tokens"]
    assert 0 < found["long"]["truncated"] < 1
    assert found["long"]["best"]["reward"] > found["long"]["median_reward"] > found["long"]["worst"]["reward"]
    assert "short pays empty" in cli("preview", moon.config, "--arm", "short")[1]
    assert not moon.results.exists()


def test_a_verifier_pays_no_probe(project, cli):
    project.task("math", [{"prompt": text, "answer": "7"} for text in PROMPTS])
    [row] = previews(cli, project, "--prompts", "3").values()
    assert (paid(row), row["signal_share"], {probe["reward"] for probe in row["probes"]}) == (set(), 0, {0})


def test_probes_are_played_in_an_environment(game, cli):
    Path("words.py").write_text("HINT = 'moon'")
    assert "echo" in paid(
        previews(cli, game.edit(train={"group_size": 4}, task={"max_turn_tokens": 6}), "--prompts", "2")["e0"]
    )


def test_it_keeps_to_the_budget_and_asks_for_no_verdict_twice(project, cli, provider):
    assert "budget_usd: is required" in cli("preview", project.edit(judge=provider.judge()).config)[2]
    project.edit(judge=provider.paid_judge(), arms={"e1": {"reward": {"deviation": 1.0}}})
    assert list(previews(cli, project, "--prompts", "2")) == ["e0", "e1"]
    cost = json.loads(cli("cost", project.config, "--json")[1])
    assert (cost["calls"], cost["cache_hits"]) == (len(provider.requests), 0)
    code, _, err = cli("preview", project.edit(judge={"budget_usd": cost["total_usd"]}).config)
    assert (code, "the budget of" in err, len(provider.requests) - cost["calls"] <= 1) == (2, True, True)
