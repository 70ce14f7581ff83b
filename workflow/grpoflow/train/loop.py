"""The training loop. Every process of a job executes it, and data moves through it only as frozen records."""

from collections.abc import Sequence

from grpoflow.train.collector import Collector
from grpoflow.train.run import TrainingRun


def train_in_lockstep(cohort: Sequence[TrainingRun], collector: Collector) -> None:
    """Train each run to its end. A method, an engine or a task changes one of a run's parts, and never this loop."""
    while runs := [run for run in cohort if not run.is_over]:
        requests = [run.requests for run in runs]  # prompts, seeds and weights; with lag, those of later steps too
        collected = collector.collect(requests)  # one batch for all runs; episodes if there are turns
        for run, own in zip(runs, collected, strict=True):
            with run.working(own.seconds) as timed:  # whatever stops one run leaves the others going
                with timed("reference"):  # before scoring, so that it runs while the judge's verdicts are awaited
                    groups = run.algorithm.extend(run.batch, own.groups())  # a method may add trajectories
                    groups = run.learner.annotate(groups)  # the reference's log-probabilities, and entropies if asked
                with timed("reward"):
                    scores = run.scorer.score(groups, run.batch.step)  # channels, judge, gates
                    batch = run.algorithm.select(run.batch, groups, scores)  # advantages; tied groups may be dropped
                if run.schedule.is_full(batch):  # otherwise the next requests are for a refill
                    with timed("reference"):
                        batch = run.learner.prepare(batch)
                    for step in run.schedule.steps_of(batch):
                        with timed("update"):
                            metrics = run.learner.update(batch, step)
                        run.monitor.record(step, batch, metrics | timed.take())  # tables, guardrail, checkpoint
                run.advance(batch)
