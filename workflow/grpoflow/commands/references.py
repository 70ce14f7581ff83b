"""A run's decoders and gradient, against plain transformers and PEFT in float32."""

from pathlib import Path
from statistics import fmean

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM

from grpoflow.adapters.base import trainable
from grpoflow.cohort import Cohort
from grpoflow.core.records import Batch, Request, Sampling, Trajectory, WeightsVersion
from grpoflow.engines.orders import Order, one_by_one
from grpoflow.engines.torch.engine import TorchEngine
from grpoflow.engines.torch.grouped import sample_together
from grpoflow.models import loading
from grpoflow.store.layout import Store
from grpoflow.train.collector import LocalCollector
from grpoflow.train.minibatches import minibatches, rows_of
from grpoflow.train.run import TrainingRun


class Referenced:
    """A LoRA run at temperature 1, whose adapter is moved well away from the identity, and its twin in float32."""

    def __init__(self, store: Store, name: str, seed: int, scratch: Path) -> None:
        with Cohort(store, [(name, seed)]) as cohort:
            self._run = run = TrainingRun(cohort.members[0], None, cohort.shared, LocalCollector())
        torch.manual_seed(0)
        for key, weight in trainable(run.policy.model).items():
            if "lora_B" in key:
                weight.data.normal_(0, 0.02)
        run.policy.adapter.save(run.policy.model, scratch)
        base = AutoModelForCausalLM.from_pretrained(run.config.model, dtype=torch.float32, attn_implementation="eager")
        self._plain = PeftModel.from_pretrained(base.to(loading.device()), scratch, is_trainable=True).eval()

    def _logprobs(self, row: Trajectory) -> Tensor:
        ids = torch.tensor([row.token_ids], device=loading.device())
        logits: Tensor = self._plain(ids[:, :-1], logits_to_keep=row.policy_tokens).logits[0]
        return logits.log_softmax(dim=1).gather(1, ids[0, -row.policy_tokens :, None])[:, 0]

    @torch.no_grad()
    def decoder_error(self, path: str) -> float:
        """The mean error of a token's log-probability, after prompts of several lengths that begin alike."""
        policy, tokens = self._run.policy, self._run.config.train.max_tokens
        engine = TorchEngine(policy.model, policy.adapter, 64, graphs=path == "graphed")
        engine.path = "fused" if path == "grouped" else path
        requests = [Request(tuple(range(2, 22 + 3 * (row % 4))), row) for row in range(8)]
        # With the second set of stop tokens, rows end at different lengths.
        samplings = [
            Sampling(tokens, 1.0, frozenset(range(0, stops))) for stops in (1, policy.renderer.vocabulary // tokens)
        ]
        orders = [Order(engine, requests, WeightsVersion(0), sampling) for sampling in samplings]
        errors: list[float] = []
        for _, sample in sample_together(orders, 64) if path == "grouped" else one_by_one(orders):
            if isinstance(sample, Exception):
                raise sample
            expected = self._logprobs(Trajectory.of_turn(requests[sample.index].prompt_ids, sample))
            errors += (expected.cpu() - torch.tensor(sample.logprobs)).abs().tolist()
        return fmean(errors)

    def gradient_error(self) -> float:
        """The relative error of the first step's gradient, that of the tokens' mean of -advantage * logprob."""
        run, batch = self._run, Batch(1)
        groups = LocalCollector().collect([run.requester.requests(batch, frozenset())])[0].groups()
        batch = run.learner.prepare(run.algorithm.select(batch, groups, run.scorer.score(groups, 1)))
        [micro_batches], rows = minibatches(batch, run.config), rows_of(batch, run.config)
        run.learner.backward(micro_batches, 1)
        for row in rows:
            (-row.advantage * self._logprobs(row.trajectory).sum() / sum(each.tokens for each in rows)).backward()
        ours, theirs = (
            torch.nn.utils.parameters_to_vector(own.grad for own in trainable(model).values() if own.grad is not None)
            for model in (run.policy.model, self._plain)
        )
        return float((ours - theirs).norm() / theirs.norm())
