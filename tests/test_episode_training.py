"""Training and evaluating a real policy over several turns."""

import pytest
import torch

import tiny
from grpoflow.config.training import TrainConfig
from grpoflow.core.records import Request, Sampling, WeightsVersion
from grpoflow.engines.torch.engine import TorchEngine
from grpoflow.models.fetch import fetch
from grpoflow.models.loading import load_causal_lm
from grpoflow.system.files import remove


@pytest.mark.parametrize(("architecture", "graphs"), [("llama", False), ("qwen3", True), ("gpt2", False)])
def test_the_cache_between_turns_spares_reading_and_changes_nothing(tmp_path, architecture, graphs):
    model = load_causal_lm(fetch(str(tiny.make_policy(tmp_path, architecture))), TrainConfig()).eval()
    engine, read = TorchEngine(model, None, 8, graphs), []
    sampling = Sampling(5, 1.0, frozenset(range(1, 9)), continues=True)
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: read.append(given[0].shape[1]))
    requests = [Request((9,) * (2 + 3 * (row % 3)), row) for row in range(6)]
    for turn in range(4):
        read.clear()
        samples = sorted(engine.generate(requests, WeightsVersion(0), sampling), key=lambda sample: sample.index)
        assert read[0] == (4 if turn else 8)  # the last token that was sampled, and the longest observation
        for row, (request, sample) in enumerate(zip(requests, samples, strict=True)):
            ids = (*request.prompt_ids, *sample.token_ids)
            with torch.no_grad():
                logprobs = model(torch.tensor([ids])).logits[0, len(request.prompt_ids) - 1 : -1].log_softmax(dim=1)
            expected = logprobs.gather(1, torch.tensor(sample.token_ids)[:, None])[:, 0]
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-5)
            requests[row] = Request((*ids, *[10 + row] * (1 + (row + turn) % 3)), 100 * turn + row, sample.past)


def test_a_game_is_learned_and_every_turn_is_in_the_tables(game):
    suite = {"task": {"kind": "env", "env": "game.py:Game", "problems": 3, "max_turns": 1, "max_turn_tokens": 2}}
    train = {"steps": 12, "save_every": 12, "learning_rate": 0.03}
    game.edit(train=train, eval={"every": 12, "kl": True, "suites": {"short": suite}}).run()
    [(first, last, gap)] = game.sql(
        "SELECT avg(moons) FILTER (step <= 3), avg(moons) FILTER (step > 9), max(logprob_gap) FROM steps"
    )
    assert last > 2 * first
    assert gap < 1e-5
    for split, table in {"train": "rollouts", "validation": "samples", "test": "test_samples"}.items():
        columns = "step, prompt_id, sample, sum({}), sum(tokens), sum({})".format
        assert game.sql(f"SELECT {columns('turns', 'environment')} FROM {table} GROUP BY ALL ORDER BY ALL") == game.sql(
            f"SELECT {columns('1', 'reward')} FROM turns WHERE split = ? GROUP BY ALL ORDER BY ALL", split
        )
    assert game.sql("SELECT DISTINCT turns, episode_end FROM rollouts ORDER BY 1") == [(2, "done"), (3, "done")]
    tested = dict(game.sql("SELECT metric, value FROM test_metrics WHERE step = 12"))
    assert (tested["short/out_of_turns"], tested["kl"] > 0) == (1, True)
    page = game.report()
    assert '<small>Environment</small>\n<p class="completion">&lt;b&gt;cat&lt;/b&gt;' in page
    assert all(f"task.{limit}," in page for limit in ("max_turns = 3", "max_turn_tokens = 4"))


def test_keys_cover_the_environments_code_and_limits(game):
    def keys():
        arm = game.prepare().arm("e0")
        return arm.run(42).spec.key, arm.samples_at(arm.run(42), 42, "test", 0).spec.key

    found = [keys()]
    game.edit(resources={"env_timeout": 5})
    assert keys() == found[0]
    (game.folder / "words.py").write_text("HINT = 'dog'")
    found.append(keys())
    game.edit(task={"max_turns": 2})
    found.append(keys())
    game.edit(task={"tools": "python"})
    assert len({key for pair in (*found, keys()) for key in pair}) == 8


def test_a_single_turn_counts_as_one_unless_a_users_reward_has_that_name(moon):
    moon.edit(train={"steps": 2}).run("train", "database")
    assert moon.sql("SELECT DISTINCT turns, episode_end FROM rollouts") == [(1, None)]
    (moon.folder / "r.py").write_text("def turns(completions, **_):\n    return [0.25] * len(completions)")
    moon.edit(task={"reward": "r.py:turns"}).run("train", "database")
    assert moon.sql("SELECT DISTINCT turns FROM rollouts") == [(0.25,)]


@pytest.mark.processes
def test_a_run_resumes_exactly_and_plays_the_same_in_a_shared_job(game):
    def episodes(arm):
        return [[row["episode_turns"] for row in step["rollouts"]] for step in game.records(arm)]

    arms = {"dapo": {"method": "dapo"}, "lag": {"train": {"max_lag": 1}}}
    game.edit(arms=arms).run("train")
    whole = {arm: (game.adapter(arm), episodes(arm)) for arm in ("e0", *arms)}
    remove(game.results)
    game.edit(train={"steps": 2}).run("train").edit(train={"steps": 4}).run("train")
    assert game.adapter() == whole["e0"][0]
    assert all(episodes(arm) == played for arm, (_, played) in whole.items())

    remove(game.results)
    game.edit(resources={"runs_per_job": 4}).share("train")
    assert game.outcome()["runs_in_job"] == 3
    assert all(episodes(arm) == played for arm, (_, played) in whole.items())
    assert max(step["figures"]["logprob_gap"] for step in game.records()) < 1e-5


@pytest.mark.processes
def test_a_judge_sees_the_transcript(game, provider):
    game.edit(judge=provider.judge(), reward={"quality": 1}, train={"steps": 2}).run("train", "database")
    asked = [str(request) for request in provider.requests if "Environment:" in str(request)]
    assert asked
    assert all("king" in text and text.count("Assistant:") >= 2 for text in asked)
    assert game.sql("SELECT count(*) - count(quality) FROM rollouts") == [(0,)]
