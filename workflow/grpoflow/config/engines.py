"""Settings of what samples completions."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from grpoflow.config.block import ENVIRONMENT_NAME, Block, check_address, invalid
from grpoflow.config.stages import (
    NOTHING,
    SAMPLING,
    TRAIN,
)

Sync = Literal["auto", "shared", "lora_swap", "lora_restart", "restart", "in_place", "transfer"]

#: The values that vLLM's `--max-lora-rank` takes.
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)

#: vLLM's share of a GPU while `memory_share` is unset.
SHARE_BESIDE_TRAINER, SHARE_ALONE = 0.3, 0.85

_LAUNCH = {"python", "args", "memory_share", "start_timeout"}
_USED_BY = {
    "torch": {"cuda_graphs"},
    "auto": _LAUNCH | {"timeout", "sleep"},
    "vllm": _LAUNCH | {"timeout", "sleep"},
    "server": _LAUNCH | {"timeout", "gpus"},
    "url": {"timeout", "url", "api_key_env"},
}


class EngineConfig(Block):
    """What samples completions, and how new weights reach it."""

    kind: Annotated[Literal["auto", "torch", "vllm", "server"], SAMPLING] = "auto"
    """`torch` samples from the trainer's own weights. `vllm` shares each trainer process's GPU. `server` is vLLM on
    further GPUs, or at `url`. `auto` takes `vllm` where there is a GPU and it can serve the adapter."""
    batch_size: Annotated[int, SAMPLING] = Field(64, ge=1)
    """The most completions sampled at once."""
    cuda_graphs: Annotated[bool, SAMPLING] = False
    """With `torch`, replay each decoding step as a CUDA graph. The capture has never run on a GPU."""
    sync: Annotated[Sync, TRAIN] = "auto"
    """How the trainer's weights reach the sampler. `auto` takes `shared` for torch, and for vLLM `lora_swap`, or
    `in_place` with a full adapter. `transfer` sends whole weights from GPU to GPU."""
    sync_every: Annotated[int, TRAIN] = Field(3, ge=1)
    """Steps between restarts, for `lora_restart` and `restart`."""
    memory_share: Annotated[float | None, NOTHING] = Field(None, gt=0, lt=1)
    """vLLM's share of GPU memory. Unset: 0.3 beside a trainer, and else 0.85."""
    sleep: Annotated[bool, NOTHING] = False
    """vLLM beside a trainer gives its GPU memory back between batches, and keeps its weights in main memory."""
    gpus: Annotated[int, NOTHING] = Field(1, ge=1)
    """The GPUs of a server that grpoflow starts, in tensor parallel."""
    url: Annotated[str | None, NOTHING] = None
    """The address of a vLLM server of your own, which must see the results folder at the same path."""
    api_key_env: Annotated[str | None, NOTHING] = Field(None, pattern=ENVIRONMENT_NAME)
    """The name of the environment variable that holds that server's key."""
    python: Annotated[str | None, NOTHING] = Field(None, min_length=1)
    """The Python of another environment, in which vLLM is installed. Unset: grpoflow's own."""
    args: Annotated[list[str], SAMPLING] = []
    """More arguments for `vllm serve`."""
    timeout: Annotated[float, NOTHING] = Field(600.0, gt=0)
    """Seconds without an answer after which vLLM counts as hung."""
    start_timeout: Annotated[float, NOTHING] = Field(1200.0, gt=0)
    """Seconds that vLLM may take to start."""

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        use = "url" if self.url and self.is_server else self.kind
        changed = self.model_dump(exclude_defaults=True).keys()
        if idle := sorted(changed - _USED_BY[use] - {"kind", "batch_size", "sync", "sync_every"}):
            raise invalid(idle[0], f"does nothing with {'a url' if use == 'url' else f'kind: {self.kind}'}")
        vllm = ("lora_swap", "lora_restart", "restart", "in_place", "transfer")
        syncs = {"auto": (), "torch": ("shared",), "url": ("lora_swap",)}.get(use, vllm)
        if self.sync not in ("auto", *syncs):
            what = "a server that grpoflow does not own" if use == "url" else f"kind: {self.kind}"
            raise invalid("sync", f"{self.sync} cannot work with {what}, which takes {', '.join(('auto', *syncs))}")
        if "sync_every" in changed and not self.restarts:
            raise invalid("sync_every", "does nothing unless sync is lora_restart or restart")
        if self.url:
            check_address("url", self.url)
        return self

    def of_kind(self, kind: str) -> Self:
        """These settings for an engine of that kind."""
        return self.model_copy(update={"kind": kind})

    def resolved(self, vllm_suits: bool) -> Self:
        """These settings with `auto` settled."""
        return self.of_kind("vllm" if vllm_suits else "torch") if self.is_auto else self

    # Other modules ask the properties below what an engine can do, and never compare its kind.

    @property
    def is_auto(self) -> bool:
        """Whether the job's hardware is yet to decide the kind."""
        return self.kind == "auto"

    @property
    def in_process(self) -> bool:
        """Whether it samples from a model in the job's own process, and so with the learner's kernels."""
        return self.kind == "torch"

    @property
    def shares_gpu(self) -> bool:
        """Whether each training process has a vLLM on its own GPU."""
        return self.kind == "vllm"

    @property
    def is_server(self) -> bool:
        """Whether one vLLM serves all of a run's processes."""
        return self.kind == "server"

    @property
    def uses_vllm(self) -> bool:
        """Whether vLLM samples, wherever it runs."""
        return self.shares_gpu or self.is_server

    @property
    def starts_vllm(self) -> bool:
        """Whether the job starts that vLLM itself."""
        return self.uses_vllm and not self.url

    def sync_for(self, whole_weights: bool) -> Sync:
        """`sync`, or what `auto` comes to for an adapter that vLLM takes as `whole_weights` or as a LoRA."""
        if self.sync != "auto":
            return self.sync
        return "shared" if self.in_process else "in_place" if whole_weights else "lora_swap"

    @property
    def restarts(self) -> bool:
        """Whether new weights arrive by restarting vLLM, so that the sampler lags the trainer."""
        return self.sync in ("lora_restart", "restart")

    @property
    def merges(self) -> bool:
        """Whether vLLM is given whole weights in training, and not an adapter."""
        return self.sync in ("restart", "in_place", "transfer")

    @property
    def own_gpus(self) -> int:
        """The GPUs that this engine needs apart from the trainer's."""
        return self.gpus if self.is_server and not self.url else 0
