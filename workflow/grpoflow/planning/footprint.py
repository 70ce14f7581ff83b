"""Estimates of the GPU memory that one training process and its sampler take, in bytes.

They assume the worst batch: every prompt has `task.max_prompt_tokens`, and every completion `train.max_tokens`.
"""

from dataclasses import dataclass

from grpoflow.config.adapters import LoraAdapterConfig, ReftAdapterConfig
from grpoflow.config.settings import Arm
from grpoflow.planning.model_shape import ModelShape
from grpoflow.study.plan import micro_batch_size
from grpoflow.study.setups import Setup

#: Up to this many logits are kept for the backward pass. Past it, the chunked head computes them a second time.
MOST_KEPT_LOGITS = 2**26
_OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2, "adafactor": 0, "sgd": 0}
#: Bytes for each logit that is kept: its float32 copies and their gradients. Sorting for `top_p` adds more.
_LOGIT_BYTES, _FILTERED_LOGIT_BYTES = 16, 32
#: vLLM's CUDA context, graphs and activations.
_VLLM_OVERHEAD = 2e9


@dataclass(frozen=True)
class Footprint:
    """An arm's memory with a model of this shape."""

    shape: ModelShape
    arm: Arm
    #: How many runs like the arm's share the base model. They sample together, and update one at a time.
    runs: int = 1

    @property
    def own_state(self) -> float:
        """What each run holds between steps: its trainable weights, any copy as KL reference, and the optimiser's."""
        arm = self.arm
        copies = 1 + bool(arm.train.beta and not arm.teacher and (self._full or arm.init_from))
        copies += not self._full  # the weights before the step, which `UpdateNorms` keeps
        return self._trainable * (4 * copies + _OPTIMIZER_BYTES[arm.train.optimizer])

    @property
    def resident(self) -> float:
        """What the trainer holds between steps: weights, the KL reference and the optimiser's state."""
        arm, shape = self.arm, self.shape
        frozen: float = self._width * shape.embedding_parameters
        frozen += self._blocks * (0.53 if arm.train.load_in_4bit else self._width)
        held = self.runs * self.own_state + (0 if self._full else frozen)
        if arm.resources.world_size > 1 and not arm.resources.shard:
            held += 4 * self._trainable  # DDP's buckets
        if arm.train.float32_head and not self._full:
            held += 4 * shape.vocabulary * shape.hidden
        teacher = (shape.teacher or shape.parameters) * bool(arm.teacher)
        return held + self._width * (teacher + shape.parameters * bool(Setup.of(arm).frozen_model))

    @property
    def update(self) -> float:
        """What an update adds at its peak: gradients, one micro-batch's activations, and logits."""
        shape, train, rows = self.shape, self.arm.train, micro_batch_size(self.arm)
        tokens = rows * self._longest
        if train.gradient_checkpointing:
            activations = tokens * (shape.layers * shape.hidden * self._residual_width + 2 * self._block_activations)
        else:
            activations = tokens * (shape.layers + 1) * self._block_activations
        logits = rows * Setup.of(self.arm).policy_tokens * shape.vocabulary
        filters = train.top_p < 1 or train.top_k
        head = logits * _FILTERED_LOGIT_BYTES if filters else min(logits, MOST_KEPT_LOGITS) * _LOGIT_BYTES
        # Autocast keeps a bfloat16 copy of each float32 weight for the length of a pass.
        casts = 2 * (shape.parameters if self._full else self._trainable) if self._width == 2 else 0
        gathered = 3 * self._residual_width * shape.block_parameters / shape.layers if self.arm.resources.shard else 0
        return 4 * self._trainable + casts + gathered + activations + head

    @property
    def torch_sampler(self) -> float:
        """What sampling with the torch engine adds at its peak."""
        shape, prompts = self.shape, -(-self._sampled_rows // self.arm.train.group_size)
        prefill = (
            prompts * self._longest * self._width * (4 * shape.intermediate * shape.active_experts + 8 * shape.hidden)
        )
        copy = self._width * shape.parameters if self._full and self._width == 2 else 0
        second = 4 * self._trainable * self.runs if self.arm.train.max_lag else 0
        stacked = 2 * self._width * self._trainable * self.runs if self.runs > 1 else 0
        return copy + second + stacked + prefill + self._sampled_rows * (self.sequence_cache + 24 * shape.vocabulary)

    @property
    def sequence_cache(self) -> float:
        """The attention cache of one prompt and its completion."""
        return 2 * self.shape.layers * self.shape.keys * self._width * self._longest

    def vllm(self, sequences: int | None = None, gpus: int = 1) -> float:
        """What vLLM needs on each of its GPUs to hold so many sequences at once, or else all of a batch."""
        adapter = 0 if self._full else self._width * self._trainable * self.runs
        cache = (sequences or self._sampled_rows) * self.sequence_cache
        return (self._width * self.shape.parameters + adapter + cache) / gpus + _VLLM_OVERHEAD

    @property
    def _full(self) -> bool:
        return self.arm.adapter.kind == "full"

    @property
    def _width(self) -> int:
        return 4 if self.arm.train.dtype == "float32" else 2

    @property
    def _residual_width(self) -> int:
        return 4 if self._full else self._width

    @property
    def _longest(self) -> int:
        longest = Setup.of(self.arm).rollout_tokens
        return min(longest, self.shape.context or longest)

    @property
    def _sampled_rows(self) -> int:
        train, resources = self.arm.train, self.arm.resources
        prompts = -(-train.prompts_per_step // resources.world_size)
        undivided = self.arm.engine.is_server or (resources.shard and not self.arm.engine.shares_gpu)
        rows = train.completions if undivided else prompts * train.group_size
        return self.runs * min(self.arm.engine.batch_size, rows)

    @property
    def _blocks(self) -> float:
        """This process's share of the blocks' parameters."""
        return self.shape.block_parameters / (self.arm.resources.world_size if self.arm.resources.shard else 1)

    @property
    def _adapted(self) -> list[tuple[int, int]]:
        """The linear layers of a block that learn. If a LoRA's targets have names of their own, all are counted."""
        layers, adapter = self.shape.linear_layers, self.arm.adapter
        if isinstance(adapter, LoraAdapterConfig):
            layers = dict(list(layers.items())[: 4 if self.shape.experts > 1 else None])  # attention, without experts
            return [layers[name] for name in adapter.target_modules or () if name in layers] or list(layers.values())
        return list(layers.values()) if self._full else []

    @property
    def _trainable(self) -> float:
        """This process's trainable parameters. An adapter of the user's own is taken to have few."""
        shape, adapter = self.shape, self.arm.adapter
        if isinstance(adapter, LoraAdapterConfig):
            return shape.layers * adapter.rank * sum(map(sum, self._adapted))
        if isinstance(adapter, ReftAdapterConfig):
            return shape.layers * 2 * adapter.rank * shape.hidden
        return self._blocks + shape.embedding_parameters if self._full else 0

    @property
    def _block_activations(self) -> float:
        """What one block keeps of one token for the backward pass."""
        shape = self.shape
        norms = 2 * shape.hidden * (8 if self._full else 4)
        attention, mlp = 2 * (shape.queries + shape.keys), 3 * shape.intermediate * shape.active_experts
        return norms + self._width * (attention + mlp + sum(inputs for inputs, _ in self._adapted))
