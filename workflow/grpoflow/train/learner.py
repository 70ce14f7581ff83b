"""Learns from batches. This is the only file through which a study uses TRL.

TRL supplies the losses, through its trainers' `compute_loss`, and a chunked output head. Its trainers are built on a
tiny stand-in model and never see the policy, so they cannot patch it, and several learners can share one base model.
"""

import copy
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from pydantic import TypeAdapter, ValidationError
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.trainer.utils import add_fused_lm_head

from grpoflow.adapters.base import trainable
from grpoflow.algorithms.own import OnDemand, OwnFunctions
from grpoflow.config.settings import Arm
from grpoflow.config.training import TRL_AVERAGING
from grpoflow.core.records import Batch, Diverged, RolloutGroup, Trajectory
from grpoflow.errors import UserError
from grpoflow.models import loading
from grpoflow.study.plan import micro_batch_size
from grpoflow.system.hashing import derive_seed
from grpoflow.train import distributed
from grpoflow.train.history import WeightHistory
from grpoflow.train.logprobs import LogProbs, TokenScores, as_rows
from grpoflow.train.minibatches import Row, chunks, equal_share, minibatches, weights_of
from grpoflow.train.objective import MicroBatch, Objective, Tally, batch_figures, summary
from grpoflow.train.reference import Reference
from grpoflow.train.sharded import ShardedOptimizer, clip_sharded_gradients, is_sharded

_OPTIMIZERS = {
    "adamw": {},
    "adamw_8bit": {"optim": "adamw_bnb_8bit"},
    **{n: {"optim": n} for n in ("adafactor", "sgd")},
}
_SHORT_PASS_TOKENS = 1024
_SAME_NAME = {"learning_rate", "warmup_steps", "weight_decay", "max_grad_norm", "epsilon", "epsilon_high"}


class Learner:
    """A policy with its loss, optimiser and KL reference. It keeps nothing from one batch to the next but those."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        own: OwnFunctions,
        reference: Reference | None,
        shares_weights: bool,
    ) -> None:
        """`shares_weights` says whether the sampler uses these weights. If not, the loss corrects for it."""
        arm, seed = own.arm, own.seed
        self.model, self._arm, self._seed, self._own, self._reference = model, arm, seed, own, reference
        #: What the user's functions want to know of each token, and only a pass of the policy can tell.
        named = distributed.from_leader(lambda: own.names("advantage")) if arm.train.own_advantage else set()
        named |= {"entropy"} if "batch_entropy" in own.names("loss_type") else set()
        self._asked = sorted(named & {"entropy", "certainty"})
        self._trl = TrlLoss(arm, seed, model.config, tokenizer, shares_weights)
        self.args = self._trl.args
        self._objective = Objective(own, self._trl, shares_weights)
        self._parameters = list(trainable(model).values())
        self.optimizer = self._trl.trainer.create_optimizer(model)
        #: Only where the trainable weights themselves are sharded.
        self.sharded = None
        if any(map(is_sharded, self._parameters)):
            decayed = self._trl.trainer.get_decay_parameter_names(model)
            self.sharded = ShardedOptimizer(self.optimizer, trainable(model), decayed)
        self._scheduler = self._trl.trainer.create_scheduler(self.args.max_steps)
        self.logprobs = _logprobs_of(model, arm, self._trl.trainer.aux_loss_enabled)
        self._of_reference = self.logprobs
        if reference and reference.teacher:
            self._of_reference = _logprobs_of(reference.teacher, arm, is_saved_policy=not arm.teacher_model)
        self.history = WeightHistory(model, arm.train.max_lag) if arm.train.max_lag else None
        self._synced: Any = self.logprobs
        if distributed.size() > 1 and not arm.resources.shard:
            bucket = self.args.ddp_bucket_cap_mb
            # No gradient reaches a vision tower, or an expert that no token was sent to.
            unused = arm.adapter.kind == "full" and not loading.is_plain_decoder(model)
            options = {"broadcast_buffers": False, "bucket_cap_mb": bucket, "find_unused_parameters": unused}
            self._synced = DistributedDataParallel(self.logprobs, **options)

    def annotate(self, groups: Sequence[RolloutGroup]) -> list[RolloutGroup]:
        """The groups with what their advantages need, and with their reference log-probabilities.

        If some groups may be dropped, `prepare` computes the latter for the rest.
        """
        if self._asked or self._arm.train.add_trajectories:
            groups = self._with_own_pass(groups)
        return list(groups) if self._arm.train.drop_tied else self._with_reference(groups)

    def prepare(self, batch: Batch) -> Batch:
        """The batch with all that must be computed before its first update. Any learner can then learn from it."""
        groups = self._with_reference([group.rollouts for group in batch.kept])
        if not (self._arm.train.is_on_policy or all(group.trajectories[0].old_logprobs for group in groups)):
            groups = self._with_own_pass(groups)
        done = iter(groups)
        return replace(batch, groups=tuple(g if g.dropped else replace(g, rollouts=next(done)) for g in batch.groups))

    def update(self, batch: Batch, step: int) -> dict[str, float | None]:
        """Take one optimiser step on each minibatch of a prepared batch, and return the step's metrics."""
        equal_weights_gap = self._gap_at_equal_weights(self.history, batch) if self.history else None
        # The order of rows, and dropout, use torch's generator, which must not depend on earlier steps.
        torch.manual_seed(derive_seed("step", self._seed, batch.step, distributed.rank()))
        updates = minibatches(batch, self._arm)
        if step != batch.step:
            torch.manual_seed(derive_seed("step", self._seed, step, distributed.rank()))
        if distributed.size() > 1 and "state" in self._own.names("loss_type"):  # only the leader's is saved
            self._own.memory.state = _leaders(self._own.memory.state)
        of_batch = batch_figures(batch, self._arm)
        learning_rate, tallies, norms = self.optimizer.param_groups[0]["lr"], [], []
        for micro_batches in updates or [[]]:  # with every group dropped there is no gradient, and no weight moves
            tallies += self.backward(micro_batches, step, of_batch)
            clip = clip_sharded_gradients if self.sharded else torch.nn.utils.clip_grad_norm_
            norms.append(float(clip(self._parameters, self.args.max_grad_norm or torch.inf)))
            self.optimizer.step()
            self.optimizer.zero_grad()
        self._scheduler.step()
        self._trl.forget()
        if self.args.torch_empty_cache_steps and (step - 1) % self.args.torch_empty_cache_steps == 0:
            torch.cuda.empty_cache()
        metrics = summary(distributed.gather(lambda: [tallies]), len(norms))
        if self.history:
            metrics |= {"logprob_gap": equal_weights_gap, "lagged_logprob_gap": metrics["logprob_gap"]}
        return {**self._logged(), **metrics, "grad_norm": fmean(norms), "learning_rate": learning_rate}

    def _logged(self) -> dict[str, float]:
        """The mean of each figure that the method's functions have logged in this step, in any process."""
        self._own.end_step()
        parts = distributed.gather(lambda: [self._own.logged.take()]) if self._arm.train.functions else []
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: fmean(value for part in parts for value in part.get(name, ())) for name in names}

    def backward(
        self, micro_batches: Sequence[Sequence[Row]], step: int, of_batch: OnDemand | None = None
    ) -> list[Tally]:
        """Add the gradient of one minibatch to the parameters'. `of_batch` is for a loss of the user's."""
        loading.start_training(self.model)
        tallies = []
        joined = self._is_one_pass([row.trajectory for rows in micro_batches for row in rows])
        passes = [micro_batches] if joined else [[rows] for rows in micro_batches]
        for index, together in enumerate(passes, start=1):
            waits = self._synced is not self.logprobs and index < len(passes)
            with self._synced.no_sync() if waits else nullcontext():
                scores = self._forward([row for rows in together for row in rows]).split(map(len, together))
                micros = map(MicroBatch.of, together, scores)
                found = [self._objective(micro, len(micro_batches), step, of_batch or {}) for micro in micros]
                torch.autograd.backward([loss for loss, _ in found if loss.requires_grad])
            tallies += [tally for _, tally in found]
        if self._arm.resources.shard:
            distributed.average_gradients(each for each in self._parameters if not is_sharded(each))
        return tallies

    @torch.no_grad()
    def check_finite(self, prompt_ids: Sequence[int]) -> None:
        """Raise `Diverged` if the policy's logits for a prompt are not finite."""
        if not self.model(torch.tensor([prompt_ids], device=loading.device())).logits.isfinite().all():
            raise Diverged("the policy's logits are not finite")

    def save_state(self, folder: Path) -> None:
        """Write what resuming needs, apart from the weights."""
        torch.save((self.sharded or self.optimizer).state_dict(), folder / "optimizer.pt")
        torch.save(self._scheduler.state_dict(), folder / "scheduler.pt")
        self._own.save(folder)
        if self.history:
            self.history.save(folder)

    def load_state(self, folder: Path) -> None:
        """Read what `save_state` wrote. The learning rate and the other settings stay this arm's, as a fork needs."""
        settings = [
            {key: own for key, own in group.items() if key != "params"} for group in self.optimizer.param_groups
        ]
        state = torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True, mmap=bool(self.sharded))
        (self.sharded or self.optimizer).load_state_dict(state)
        done = self._scheduler.last_epoch = torch.load(folder / "scheduler.pt", weights_only=True)["last_epoch"]
        for group, own, factor in zip(self.optimizer.param_groups, settings, self._scheduler.lr_lambdas, strict=True):
            group.update(own, lr=own["initial_lr"] * factor(done))
        self._own.load(folder)
        if self.history:
            self.history.load(folder)

    def _gap_at_equal_weights(self, history: WeightHistory, batch: Batch) -> float:
        """The first group's mean gap to the sampler under the weights that sampled it, so that lag is no part of it."""
        history.remember(batch.step - 1)
        group = batch.groups[0].rollouts
        rows = [replace(row, support_sizes=None) for row in group.trajectories[: group.sampled]]
        with history.applied(rows[0].version):
            found = self._without_gradient(self.logprobs, [replace(group, trajectories=rows)], ("logprobs",))
        pairs = (zip(ours, row.logprobs or (), strict=True) for (ours,), row in zip(found, rows, strict=True))
        return fmean(abs(ours - theirs) for row in pairs for ours, theirs in row)

    def _is_one_pass(self, rows: Sequence[Trajectory]) -> bool:
        """A CPU spends a short pass mostly on reading the weights, so there short micro-batches are run together."""
        is_plain = self.logprobs.packs and loading.device().type == "cpu" and distributed.size() == 1
        return is_plain and 0 < sum(len(row.token_ids) for row in rows) <= _SHORT_PASS_TOKENS

    def _forward(self, rows: Sequence[Row]) -> TokenScores:
        """Rows that cannot have a gradient are run without one, since they count only in the step's metrics."""
        every_row = distributed.size() > 1 or self._trl.trainer.aux_loss_enabled or self.args.entropy_coef
        learns = [bool(every_row or self._objective.has_gradient(row)) for row in rows]
        learns[0] |= not any(learns)  # a gradient of zero still lets momentum and weight decay act
        if all(learns):
            scores: TokenScores = self._synced([row.trajectory for row in rows])
            return scores
        # Run the no-grad rows first: each forward pass replaces the adapter's position mask, and backward() needs
        # that of the rows that learn.
        with torch.no_grad():
            idle = self.logprobs([row.trajectory for row, flag in zip(rows, learns, strict=True) if not flag])
        live = self.logprobs([row.trajectory for row, flag in zip(rows, learns, strict=True) if flag])
        return TokenScores.merged(live, idle, learns)

    def _with_own_pass(self, groups: Sequence[RolloutGroup]) -> list[RolloutGroup]:
        """The groups with what is asked of each token, and with its old log-probability if the ratio can leave 1."""
        stored = {} if self._arm.train.is_on_policy else {"logprobs": "old_logprobs", "support_sizes": "support_sizes"}
        stored |= {name: name for name in self._asked}
        found = iter(self._without_gradient(self.logprobs, groups, list(stored)))
        done = (_annotated(group, found, list(stored.values())) for group in groups)
        return [replace(group, trajectories=list(map(_against_its_writer, group.trajectories))) for group in done]

    def _with_reference(self, groups: Sequence[RolloutGroup]) -> list[RolloutGroup]:
        if not self._reference or all(group.trajectories[0].reference_logprobs for group in groups):
            return list(groups)
        reference, rows = self._reference, tuple(row for group in groups for row in group.trajectories)

        def compute() -> list[Any]:
            with reference.model():
                return self._without_gradient(self._of_reference, groups, ("unfiltered",))

        # Runs with the same seed and start have the same first batch, and no later one.
        key = ("reference", reference.start, self._arm.train.temperature, rows)
        found = iter(compute() if rows[0].version or rows[0].logprobs is None else reference.shared.once(key, compute))
        return [_annotated(group, found, ("reference_logprobs",)) for group in groups]

    @torch.no_grad()
    def _without_gradient(self, logprobs: LogProbs, groups: Sequence[RolloutGroup], names: Sequence[str]) -> list[Any]:
        """For each trajectory, these fields of its `TokenScores`. The processes share the work."""
        rows = [row for group in groups for row in group.trajectories]
        if not rows:
            return []
        logprobs.eval()
        parts = [rows] if self._is_one_pass(rows) else chunks(equal_share(rows, rows[0]), micro_batch_size(self._arm))
        passes = (logprobs(part, with_certainty="certainty" in names) for part in parts)
        own = [
            [tuple(each.tolist()) for each in values]
            for scores in passes
            for values in zip(*(getattr(scores, name) for name in names), strict=True)
        ]
        return distributed.gather(lambda: own)[: len(rows)]


def _annotated(group: RolloutGroup, found: Any, names: Sequence[str]) -> RolloutGroup:
    rows: list[Trajectory] = [replace(row, **dict(zip(names, next(found), strict=True))) for row in group.trajectories]
    return replace(group, trajectories=rows)


def _against_its_writer(row: Trajectory) -> Trajectory:
    """The ratio of an added trajectory is taken against whatever wrote it, or else against the policy as it is."""
    return replace(row, logprobs=(own := row.logprobs or row.old_logprobs), old_logprobs=own) if row.added else row


def _leaders(state: dict[Any, Any]) -> dict[Any, Any]:
    """The leader's own dict, which its reward functions hold too, and a copy of it in the other processes."""
    shared = distributed.from_leader(lambda: state)
    return shared if distributed.rank() else state


def _logprobs_of(model: Any, arm: Arm, with_aux_loss: bool = False, is_saved_policy: bool = False) -> LogProbs:
    """TRL's chunked head replaces a model's `forward`, so it is put on a shallow copy, which shares the weights."""
    if hasattr(model.get_output_embeddings(), "base_layer"):
        raise UserError(f"adapter {arm.adapter.kind} adapts the output head, which training reads directly")
    train = (
        arm.train.model_copy(update={"temperature": 1.0, "top_p": 1.0, "top_k": 0})
        if arm.train.is_supervised
        else arm.train
    )
    chunked = copy.copy(model.get_base_model() if hasattr(model, "get_base_model") else model)
    add_fused_lm_head(chunked, train.temperature, train.float32_head, outputs=("log_probs", "entropy"))
    entropy_in_loss = bool(train.own_loss or arm.trl.get("entropy_coef"))
    plain = arm.adapter.vllm_form == "lora" and not (arm.adapter.positions or arm.resources.shard or is_saved_policy)
    return LogProbs(model, chunked, train, with_aux_loss, entropy_in_loss, plain)


class TrlLoss:
    """TRL's loss of one micro-batch whose forward pass is already done."""

    def __init__(self, arm: Arm, seed: int, model_config: Any, tokenizer: Any, shares_weights: bool) -> None:
        self.args, self._train = trl_config(arm, seed), arm.train
        data = Dataset.from_dict({"prompt": [""], "input_ids": [[0]]})
        self.trainer = GRPOTrainer(_stand_in(model_config), lambda **_: [], self.args, data, processing_class=tokenizer)
        # TRL corrects for a sampler that differs only under `use_vllm`, which in its constructor would start a vLLM.
        self.trainer.use_vllm = not shares_weights
        self._source: Any = self.trainer
        if arm.train.is_supervised:
            same = {
                name: getattr(self.args, name)
                for name in ("seed", "use_cpu", "bf16", "router_aux_loss_coef", "disable_tqdm")
            }
            args = SFTConfig(self.args.output_dir, dataset_kwargs={"skip_prepare_dataset": True}, **same)
            self._source = SFTTrainer(_stand_in(model_config), args, train_dataset=data, processing_class=tokenizer)
        self._source.remove_callback(PrinterCallback)
        # Each micro-batch is given to TRL as a whole batch, and `Objective` accumulates them.
        self._source.current_gradient_accumulation_steps = 1

    def __call__(self, micro: MicroBatch, weights_R1: Tensor) -> Tensor:
        """The sum over tokens of the loss times its row's weight, plus TRL's entropy bonus and router loss."""
        output = SimpleNamespace(log_probs=micro.logprobs, entropy=micro.entropy, aux_loss=micro.aux_loss)
        mask = micro.mask.long()
        inputs: dict[str, Any]
        if self._train.is_supervised:
            # SFTTrainer sums the tokens' losses, and here multiplies the sum by the number of processes.
            output.log_probs = micro.logprobs * micro.mask * weights_R1 / distributed.size()
            output.label_mask, output.is_top1 = micro.mask.bool(), torch.zeros_like(mask)
            inputs, items = {"attention_mask": mask}, mask.new_ones(())
        else:
            # TRL ties its averaging to the loss type. Every loss is proportional to the advantage, so scaling a row's
            # advantage by our weight over TRL's gives our averaging.
            theirs = weights_of(micro.rows, TRL_AVERAGING[self.args.loss_type], len(mask), self._train.max_tokens)
            scale_R1 = (weights_R1 / as_rows([[weight] for weight in theirs], mask.device)).nan_to_num()
            items = mask.sum() * distributed.size()
            inputs = {
                **dict.fromkeys(("prompt_ids", "prompt_mask"), mask[:, :1]),
                **dict.fromkeys(("completion_ids", "completion_mask"), mask),
                "advantages": micro.advantages * scale_R1,
                "old_per_token_logps": micro.old_logprobs,
                "sampling_per_token_logps": micro.sampler_logprobs,
                "num_items_in_batch": items,
            }
        loss: Tensor = self._source.compute_loss(lambda **_: output, inputs, num_items_in_batch=items)
        return loss

    def forget(self) -> None:
        """Drop the metrics that TRL has gathered, which would otherwise grow with every step."""
        self._source.log({})
        self._source.state.log_history.clear()


def _stand_in(like: Any) -> Any:
    """A model with no blocks, which tells TRL only whether the policy has a router loss."""
    router = {
        name: getattr(like.get_text_config(), name)
        for name in ("output_router_logits", "router_aux_loss_coef")
        if hasattr(like.get_text_config(), name)
    }
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=4, hidden_size=2, num_attention_heads=1, num_hidden_layers=0, **router)
    )


def trl_config(arm: Arm, seed: int) -> GRPOConfig:
    """The arm's loss and optimiser as TRL's settings. Sampling, batching, the KL term and saving are not TRL's."""
    train = arm.train
    ours = {
        "output_dir": tempfile.gettempdir(),  # nothing is written there
        "seed": seed,
        "max_steps": max(train.steps, 1),
        "max_completion_length": train.max_tokens,
        "loss_type": "dapo" if train.own_loss else train.loss,
        "lr_scheduler_type": "constant_with_warmup" if train.schedule == "constant" else train.schedule,
        **train.model_dump(include=_SAME_NAME, exclude_none=True),
        **_OPTIMIZERS[train.optimizer],
        # TRL's default masks whole sequences, which takes away the gradient of long completions.
        "vllm_importance_sampling_mode": "token_truncate",
        "beta": 0.0,
        "router_aux_loss_coef": 0.0,  # the coefficient in a model's config is for pretraining, and can drown the reward
        "bf16": False,
        "use_cpu": loading.device().type == "cpu",
        "disable_tqdm": True,
    }
    for key, value in arm.trl.items():
        try:
            TypeAdapter(GRPOConfig.__dataclass_fields__[key].type).validate_python(value, strict=True)
        except ValidationError as error:
            raise UserError(f"trl.{key}: {error.errors()[0]['msg']}; found {value!r:.60}") from None
    try:
        return GRPOConfig(**ours | arm.trl)
    except ValueError as error:
        raise UserError(f"trl: {' '.join(str(error).split())}") from None
