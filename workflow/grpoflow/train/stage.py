"""The train stage. A run whose key is complete is published without importing torch."""

import logging
import shutil

from grpoflow.config.adapters import CustomAdapterConfig
from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.config.starts import ADAPTER_CODE, MANIFEST, Manifest
from grpoflow.core.files import lease, read_record, staged, write_record
from grpoflow.core.store import ArmStore
from grpoflow.errors import UserError
from grpoflow.judge import Caller, build_judge
from grpoflow.scoring import judge_of
from grpoflow.tasks.checked import sandbox_of

log = logging.getLogger(__name__)

_CARD = """\
---
{front_matter}tags: [grpo, trl, grpoflow]
---

# Arm {arm}, seed {seed}

`{base_model}` after {final_step} steps of GRPO on the `{task}` task, trained by grpoflow. The run {ending}.

- Adapter: {adapter}
- Reward weights: {weights}
- Run key: `{key}`

`model, tokenizer = grpoflow.load(path)` loads it.
The run's `run.json` has every setting, the library versions and the hardware.
"""


def train(arm: ArmStore, seed: int) -> None:
    """Bring a run to its end, and put its result where users look."""
    run = arm.run(seed)
    with lease(arm.store.published(arm.name, seed)):
        with lease(run.family):
            if not run.outcome.exists():
                check_data(arm)
                judge = judge_of(arm.store, arm.config, Caller("train", arm.name, seed))
                if judge:
                    judge.probe()
                if judge and isinstance(second := arm.config.eval.judge, ApiJudgeConfig):  # better now than later
                    build_judge(arm.store, second, Caller("eval", arm.name, seed)).probe()
                from grpoflow.train.attempt import Attempt

                Attempt(arm, seed, judge).train()
        _publish(arm, seed)


def check_data(arm: ArmStore) -> None:
    """Refuse data that cannot fill one step, or that needs a sandbox which this machine lacks."""
    count, config = arm.prepared["counts"]["train"], arm.config
    if arm.prepared["runs_code"]:
        sandbox_of(config.task).require()
    if count < config.train.prompts_per_step:
        raise UserError(
            f"{arm.store.study.source}: train.prompts_per_step is {config.train.prompts_per_step}, "
            f"but {config.task.data_name} leaves only {count} training prompts"
        )


def _publish(arm: ArmStore, seed: int) -> None:
    run, folder, config = arm.run(seed), arm.store.published(arm.name, seed), arm.config
    outcome = {"arm": arm.name, "seed": seed, **read_record(run.outcome)}
    ending = f"stopped early ({outcome['reason']})" if outcome["reason"] else "finished"
    with staged(folder / "final") as draft:
        shutil.copytree(run.weights(outcome["final_step"]), draft)
        shutil.copytree(run.tokenizer, draft, dirs_exist_ok=True)
        manifest = Manifest.of(config, outcome["base_model"], outcome["base_revision"])
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
        if isinstance(config.adapter, CustomAdapterConfig):
            code = arm.store.study.code[config.adapter.kind.rpartition(":")[0]]
            (draft / ADAPTER_CODE).write_text(code, encoding="utf-8")
        card = _CARD.format(
            front_matter=f"base_model: {outcome['base_model']}\n" if outcome["base_revision"] else "",
            task=config.task.kind,
            ending=ending,
            adapter=config.adapter.model_dump_json(),
            weights=config.weights,
            **outcome,
        )
        (draft / "README.md").write_text(card, encoding="utf-8")
    write_record(folder / "run.json", {**outcome, "config": config.model_dump(mode="json")}, indent=2)
    level = logging.WARNING if outcome["reason"] else logging.INFO
    log.log(
        level,
        "%s seed %d %s; the weights of step %d are in %s",
        arm.name,
        seed,
        ending,
        outcome["final_step"],
        folder / "final",
    )
