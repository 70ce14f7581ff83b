"""Study databases of seeded random numbers, for the report's tests and its benchmark."""

import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import duckdb
import numpy as np
import pyarrow

from grpoflow.report.contrasts import add_contrasts
from grpoflow.report.cost import load_ledger
from grpoflow.report.reasons import add_reasons
from grpoflow.report.sql import insert, quoted, run_script
from grpoflow.system.hashing import derive_seed

SENTENCE = "the lighthouse keeper found a letter in her coat and read it twice before rain came over cold water"
WEIGHTS = {
    "story": {"quality": 1.0, "deviation": 0.5, "coverage": 0.0},
    "math": {"correctness": 1.0, "format": 0.2},
    "promptops": {"correctness": 1.0, "format": 0.2, "brevity": 0.1},
    "custom": {"value": 1.0, "order": 0.5},
}
#: Each metric's level at step 0 and its spread. The first is the main one.
METRICS = {
    "story": {
        **{"deviation": (0.5, 0.05), "quality": (5, 0.3), "train_quality": (5, 0.5), "gate_pass": (0.7, 0.05)},
        **{"vendi": (2.4, 0.2), "distinct_2": (0.8, 0.03), "words": (50, 4), "tokens": (64, 5), "unjudged": (0, 0)},
    },
    "math": {"accuracy": (0.3, 0.05), "pass@4": (0.5, 0.05), "pass@16": (0.7, 0.04), "tokens": (180, 20)},
    "promptops": {
        **{"accuracy": (0.3, 0.05), "accuracy/gsm8k": (0.3, 0.05), "leaked": (0.1, 0.02)},
        **{"accuracy_no_prompt": (0.28, 0), "accuracy_step_by_step": (0.36, 0)},
    },
    "custom": {"reward": (-1, 0.2), "value": (0, 1)},
}


@dataclass
class Arm:
    """`gains` are what training adds to each metric, and `fates` the status and reason of unlucky seeds."""

    gains: dict = field(default_factory=dict)
    test_gains: dict | None = None
    fates: dict = field(default_factory=dict)
    family: str | None = None
    values: dict = field(default_factory=dict)
    steps: int | None = None
    #: Arms with the same `noise` draw the same numbers.
    noise: str | None = None


@dataclass
class Study:
    arms: dict
    kind: str = "story"
    seeds: tuple = (1, 2, 3)
    steps: int = 20
    checkpoints: int = 2
    prompts: int = 30
    rollouts: int = 8
    layers: int = 4
    #: Figures of a step, besides the reward and its channels.
    figures: tuple = ()
    contrasts: list | None = None
    comparison: dict = field(default_factory=dict)
    #: More of the study's config, such as its looks.
    more: dict = field(default_factory=dict)

    def write(self, path, *edits):
        """Build the database. `edits` are SQL, or SQL and its parameters, to run before the contrasts are taken."""
        with duckdb.connect(path) as db:
            db.begin()
            run_script(db, "schema.sql")
            insert(db, "study", [{"format": 1, "source": "config/study.yaml", "config": json.dumps(self.config())}])
            parts = {}
            for name, arm in self.arms.items():
                for seed in self.seeds:
                    for table, columns in self._run(name, arm, seed):
                        parts.setdefault(table, []).append(_table({"arm": name, "seed": seed, **columns}))
            for table, tables in parts.items():
                _append(db, table, pyarrow.concat_tables(tables, promote_options="default"))
            db.execute(
                """INSERT INTO prompts SELECT DISTINCT prompt_id, 'Write about ' || prompt_id || ', in the rain.', ?
                FROM samples""",
                [None if self.kind == "story" else '"42"'],
            )
            for split in ("", "test_"):
                db.execute(
                    f"""INSERT INTO {split}metrics SELECT arm, seed, step, metric, avg(value), count(value),
                    count(*) - count(value) FROM {split}prompt_metrics GROUP BY ALL"""
                )
            load_ledger(db, SimpleNamespace(ledger=path.with_name("no ledger"), study=SimpleNamespace(prices={})))
            db.execute(
                """INSERT INTO judge_calls BY NAME SELECT arm, seed, 'train' AS stage, 'a-judge' AS model,
                'ok' AS status, false AS cached, 500 AS input_tokens, 40 AS output_tokens, 1e-4 AS cost_usd
                FROM rollouts WHERE ?""",
                [self.kind == "story"],
            )
            for edit in edits:
                db.execute(*([edit] if isinstance(edit, str) else edit))
            add_contrasts(db)
            add_reasons(db, self.config())
            db.commit()
        return path

    def config(self):
        first, *others = dict.fromkeys(arm.family or name for name, arm in self.arms.items())
        pairs = [(name, first) for name in others] if self.contrasts is None else self.contrasts
        shared = {
            "model": "a-model",
            "task": {"kind": self.kind},
            "judge": {"kind": "embedded"},
            "eval": {"judge": {"kind": "embedded", "weights": "second.json"}},
        }
        main = next(iter(METRICS[self.kind]))
        return {
            "seeds": self.seeds,
            "arms": {name: shared | {"gains": arm.gains} | arm.values for name, arm in self.arms.items()},
            "contrasts": [{"arm": arm, "baseline": baseline} for arm, baseline in pairs],
            "budget_usd": 25,
            "comparison": {"metric": main, "quality_metric": "quality", "margin": 0.5} | self.comparison,
            "weights": dict.fromkeys(self.arms, WEIGHTS[self.kind]),
            "measured_weights": dict.fromkeys(self.arms, WEIGHTS[self.kind]),
            "judged": dict.fromkeys(self.arms, self.kind == "story"),
            "sweeps": {name: {"family": a.family, "values": a.values} for name, a in self.arms.items() if a.family},
            "command": "snakemake --cores 8 --configfile config/study.yaml",
        } | self.more

    def _run(self, name, arm, seed):
        """Yields the name of a table and columns for it."""
        rng = np.random.default_rng(derive_seed(arm.noise or name, seed))
        status, reason = arm.fates.get(seed, ("finished", None))
        planned, every = self.steps if arm.steps is None else arm.steps, self.steps // self.checkpoints
        steps = {"finished": planned, "missing": 0}.get(status, planned * 3 // 4)
        chosen = steps // every * every if status in ("finished", "stopped") else None
        run = {"status": [status], "reason": [reason], "steps": steps}
        if chosen is not None:
            run |= {"final_step": chosen, "chosen_step": chosen, "engine": "torch", "eval_engine": "torch"}
            run |= {"versions": '{"python": "3.11"}', "hardware": '{"cores": 2}', "trainable_parameters": 4_884_480}
            run |= {"peak_memory_gb": 2 + rng.random(), "eval_seconds": 40 + rng.random()}
        yield "runs", run
        if steps:
            yield from self._training(rng, arm, steps)
        if chosen is not None:
            test_gains = arm.gains if arm.test_gains is None else arm.test_gains
            for step in range(0, chosen + 1, every):
                yield from self._evaluation(rng, "", step, arm.gains)
            for step in {0, chosen}:
                yield from self._evaluation(rng, "test_", step, test_gains)

    def _training(self, rng, arm, steps):
        step, gain = np.arange(1, steps + 1), sum(arm.gains.values())
        names = ["reward", *WEIGHTS[self.kind], *self.figures]
        figures = {name: 0.5 + gain * step / self.steps + rng.normal(0, 0.03, steps) for name in names}
        figures |= {f"tied_{name}": rng.random(steps) / 4 for name in ("groups", *WEIGHTS[self.kind])}
        yield "steps", {"step": step, "seconds": 5 + rng.random(steps), "clip_ratio": 0.0, **figures}
        index = np.arange(steps * self.rollouts)
        rows = self._completions(rng, len(index), list(WEIGHTS[self.kind]))
        rows["reward"] = sum(weight * rows[name] for name, weight in WEIGHTS[self.kind].items())
        place = {"step": 1 + index // self.rollouts, "prompt_id": np.char.add("train-", (index // 8).astype(str))}
        yield "rollouts", {**place, "sample": index % 8, **rows}
        step, layer = np.repeat(step, self.layers), np.tile(np.arange(self.layers), steps)
        norms = {"norm": step**0.5 * (1 + layer / self.layers), "step_norm": rng.random(len(step))}
        yield "adapter_norms", {"step": step, "layer": layer.astype(str), **norms}

    def _evaluation(self, rng, split, step, gains):
        ids = [f"{split}p{index:03}" for index in range(self.prompts)]
        scores = ["quality", "train_quality", "deviation"] if self.kind == "story" else list(WEIGHTS[self.kind])
        rows = self._completions(rng, 3 * len(ids), scores)
        yield f"{split}samples", {"step": step, "prompt_id": np.repeat(ids, 3), "sample": [0, 1, 2] * len(ids), **rows}
        metrics = METRICS[self.kind]
        values = [
            rng.normal(level + gains.get(metric, 0) * step / self.steps, spread, len(ids))
            for metric, (level, spread) in metrics.items()
        ]
        place = {"step": step, "prompt_id": ids * len(metrics), "metric": np.repeat(list(metrics), len(ids))}
        yield f"{split}prompt_metrics", {**place, "value": np.concatenate(values)}

    def _completions(self, rng, count, scores):
        texts = pyarrow.array([" ".join(rng.choice(SENTENCE.split(), 40)).capitalize() + "." for _ in range(8)])
        reasons = ["truncated", "loops"] if self.kind == "story" else ["wrong", "no_answer"]
        gates = rng.choice(["pass", *reasons], count, p=[0.7, 0.2, 0.1])
        rows = {"completion": texts.take(rng.integers(8, size=count)), "gate": gates}
        rows |= {"tokens": rng.integers(20, 90, count), **{name: rng.random(count) for name in scores}}
        if "correctness" in scores:
            rows["correct"] = rows["correctness"] = (gates == "pass").astype(float)
        return rows | ({"response": "<answer>42</answer>"} if self.kind == "promptops" else {})


def _table(columns):
    """Single values are repeated down their column."""
    count = max(len(column) for column in columns.values() if not np.isscalar(column))
    return pyarrow.table({name: pyarrow.repeat(v, count) if np.isscalar(v) else v for name, v in columns.items()})


def _append(db, table, incoming):
    for name in incoming.column_names:
        db.execute(f"ALTER TABLE {table} ADD COLUMN IF NOT EXISTS {quoted(name)} DOUBLE")
    db.register("part", incoming)
    db.execute(f"INSERT INTO {table} BY NAME FROM part")
    db.unregister("part")


def stories():
    """One arm wins, one gives up too much quality, one is no different and one is worse."""
    arms = {"e0": Arm(), "e1": Arm({"deviation": 0.1, "quality": 1}), "e2": Arm({"deviation": 0.15, "quality": -2})}
    return Study(arms | {"shuffled": Arm(noise="e0"), "dull": Arm({"deviation": -0.1})})


def sweeps(kind="math"):
    """Two sweeps, one of them over two settings, and an arm that is only evaluated."""
    arms = {"base": Arm(steps=0)}
    for rate, gain in ((1e-5, 0.05), (1e-4, 0.2), (1e-3, 0.1)):
        for rank in (1, 16):
            values = {"train.learning_rate": rate, "adapter.rank": rank}
            arms[f"lora-lr{rate:g}-rank{rank}"] = Arm({"accuracy": gain + rank / 300}, family="lora", values=values)
    for layers, gain in (([2, 4], 0.1), ("all", 0.15), ([8], 0.3), ([0], 0)):
        arms[f"reft-{len(arms)}"] = Arm({"accuracy": gain}, family="reft", values={"adapter.layers": layers})
    arms["reft-9"].fates = {2: ("failed", "out of memory")}
    arms["reft-10"].fates = dict.fromkeys((1, 2, 3), ("failed", "out of memory"))
    arms["lora-lr0.001-rank16"].fates = {1: ("stopped", "diverged at step 15: the loss is not finite")}
    return Study(arms, kind)


def troubled():
    """Runs that stopped, failed, are under way or never began."""
    arms = {
        "e0": Arm(),
        "stops": Arm({"deviation": 0.2}, fates={2: ("stopped", "guardrail at step 15: gate pass fell to 0.31")}),
        "fails": Arm({"deviation": 0.2}, fates={1: ("failed", "the account has no credit left"), 3: ("running", None)}),
        "absent": Arm(fates=dict.fromkeys((1, 2, 3), ("missing", "it has not started"))),
    }
    return Study(arms)
