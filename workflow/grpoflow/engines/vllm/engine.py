"""Samples with vLLM, and brings it new weights in the way that `engine.sync` names."""

import functools
import logging
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

import torch

from grpoflow.config.engines import EngineConfig
from grpoflow.core.interfaces import Servable, ServableLora
from grpoflow.core.records import Request, Sample, Sampling, WeightsVersion
from grpoflow.engines.spec import EngineSpec
from grpoflow.engines.vllm.client import EngineDown, VllmClient
from grpoflow.engines.vllm.server import BASE_NAME, VllmServer
from grpoflow.engines.vllm.transfer import WeightSender, require_transfer
from grpoflow.errors import UserError
from grpoflow.models.loading import dtype
from grpoflow.system.files import remove, staged
from grpoflow.system.secrets import take_secret

log = logging.getLogger(__name__)

_REVIVALS = 2
#: How far rounding alone may move a log-probability between two requests. bfloat16 steps by 0.125 at a logit of 20.
_ROUNDING = {torch.float32: 0.01, torch.bfloat16: 0.4}

T = TypeVar("T")


def concurrently(calls: Sequence[Callable[[], T]], at_once: int) -> Iterator[T]:
    """Yield each call's result as it comes. vLLM batches the requests that are in flight together."""
    pool = ThreadPoolExecutor(at_once)
    try:
        for future in as_completed([pool.submit(call) for call in calls]):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class VllmEngine:
    """vLLM starts at the first request. One of our own that dies or hangs is started again."""

    def __init__(self, config: EngineConfig, spec: EngineSpec, shared: VllmServer | None = None) -> None:
        """`shared` is a server that holds other runs' adapters too, and that the caller closes."""
        self._config, self._spec, self._owns_server = config, spec, not (shared or config.url)
        training, form = spec.scratch is not None, spec.adapter_config and spec.adapter_config.vllm_form
        self._adapter = cast("Servable | None", spec.adapter)
        self._merges = form == "whole" or (config.merges and training)
        self._restarts = config.restarts and training
        self._server = VllmServer(config, spec) if self._owns_server else shared
        key = take_secret(config.api_key_env) if config.api_key_env else None
        if config.api_key_env and not key:
            raise UserError(f"engine.api_key_env: ${config.api_key_env} is not set")
        self._client = self._server.client if self._server else VllmClient(str(config.url), config.timeout, key)
        # The user's server reads from the results' file system. Whole weights go there too, as a node's disk is small.
        on_results = spec.scratch or spec.log_file.with_name(f".{uuid.uuid4().hex}.draft")
        self._handover = self._server.handover / uuid.uuid4().hex if self._server and not self._merges else on_results
        self._base, self._applies = BASE_NAME, False
        self._lora: str | None = None
        self._serving: WeightsVersion | None = None
        self._sender: WeightSender | None = None
        self._server_starts = 0
        if self._server and self._server.receives:
            require_transfer(spec.model(), config.own_gpus)

    def generate(self, requests: Sequence[Request], policy: WeightsVersion, sampling: Sampling) -> Iterator[Sample]:
        """Yield each completion as it finishes, with the version of the weights that made it."""
        pending = dict(enumerate(requests))
        for revivals in range(_REVIVALS + 1):
            try:
                complete = self.completer(policy, sampling, requests[0].prompt_ids)
                calls = [functools.partial(complete, index, request) for index, request in pending.items()]
                for sample in concurrently(calls, self._config.batch_size):
                    del pending[sample.index]
                    yield sample
                if not sampling.continues:
                    self.rest()
                return
            except EngineDown as error:
                self._serving, self._lora = None, None
                if not self._server:
                    raise UserError(f"the vLLM server at {self._config.url} failed: {error}") from None
                self._server.stop()
                if revivals == _REVIVALS:
                    raise UserError(f"vLLM keeps failing ({error}); its log is {self._server.log_file}") from None
                log.warning("vLLM failed (%s); starting it again", error)

    def completer(
        self, policy: WeightsVersion, sampling: Sampling, prompt_ids: tuple[int, ...]
    ) -> Callable[[int, Request], Sample]:
        """Bring vLLM these weights, and return a function that samples one numbered request, from any thread."""
        server = self._server
        if server and not (server.is_started and server.starts == self._server_starts):
            self._serving, self._lora = None, None
        if self._spec.shares_gpu and (not self._serving or (server and server.asleep)):
            torch.cuda.empty_cache()  # vLLM cannot have what torch keeps in its cache
        if server:
            server.wake()
        version = self._bring_up_to(policy, prompt_ids)
        model, self._server_starts = self._lora or self._base, server.starts if server else 0

        def complete(index: int, request: Request) -> Sample:
            tokens, logprobs = self._client.complete(model, request, sampling)
            return Sample(index, tokens, logprobs, tokens[-1] not in sampling.stop_ids, version)

        return complete

    def rest(self) -> None:
        """Let vLLM sleep until the next batch, if it is set to."""
        if self._server:
            self._server.sleep()

    def close(self) -> None:
        """Stop our own server, or take our adapter off one that others use."""
        if self._server and self._owns_server:
            self._server.close()
        elif self._lora:
            with suppress(EngineDown, UserError):
                self._client.unload_lora(self._lora)
        if not self._server:
            self._client.close()
        remove(self._handover)

    def export(self, name: str) -> Path:
        """Write the trainer's weights where vLLM can read them. A kill leaves nothing that needs this copy."""
        assert self._adapter
        with staged(self._handover / name, durable=False) as draft:
            (self._adapter.save_merged if self._merges else self._adapter.save)(self._spec.model(), draft)
        return self._handover / name

    def _bring_up_to(self, policy: WeightsVersion, prompt_ids: tuple[int, ...]) -> int:
        """Sync if it is time to, and return the version that is being served."""
        serving, every = self._serving, self._config.sync_every
        if serving and (serving == policy or (self._restarts and serving.version // every == policy.version // every)):
            return serving.version
        base = self._spec.source.folder
        if self._server and self._server.receives and self._adapter:
            if serving is None or self._sender is None:
                self._server.start(base, with_lora=False)
                self._sender = WeightSender(self._client, self._config.own_gpus, dtype(self._spec.loading.dtype))
            self._sender.send(self._adapter.merged_weights(self._spec.model()))
        else:
            self._load_files(policy.weights or (self._export_latest() if self._adapter else base), prompt_ids)
        self._serving = policy
        return policy.version

    def _load_files(self, weights: Path, prompt_ids: tuple[int, ...]) -> None:
        serving, base = self._serving, self._spec.source.folder
        if self._server and (not self._server.is_started or self._restarts):
            self._server.start(weights if self._merges else base, not self._merges)
            self._lora = None
        elif self._server and self._merges:
            self._server.reload(weights)
        elif serving is None and not self._server:
            self._base = self._check_users_server(prompt_ids)
        if self._adapter and not self._merges:
            self._swap(cast("ServableLora", self._adapter), weights, prompt_ids)

    def _export_latest(self) -> Path:
        remove(self._handover)
        return self.export(uuid.uuid4().hex)

    def _swap(self, adapter: ServableLora, weights: Path, prompt_ids: tuple[int, ...]) -> None:
        """vLLM loads an adapter whose module names it does not know, and applies none of it, so that is checked."""
        self._load(adapter, weights)
        if self._applies or adapter.is_identity(weights):
            return
        if not self._moves_output(prompt_ids):  # a small update is no larger than rounding
            self._load(adapter, weights, amplified=True)
            if not self._moves_output(prompt_ids):
                raise UserError("vLLM loaded the adapter but its output did not change; use engine: {kind: torch}")
            self._load(adapter, weights)
        self._applies = self._spec.scratch is not None  # a trainer's later adapters have the same modules

    def _load(self, adapter: ServableLora, weights: Path, amplified: bool = False) -> None:
        if self._lora:
            self._client.unload_lora(self._lora)
        if not adapter.mergeable:
            self._client.post("/collective_rpc", {"method": "forget_loras"})
        self._lora = f"grpoflow-{uuid.uuid4().hex}"
        if amplified or not adapter.mergeable:  # an adapter with a position is not saved in PEFT's format
            copy = self._handover / "converted"
            remove(copy)
            adapter.copy_for_vllm(weights, copy, amplified)
            weights = copy
        self._client.load_lora(self._lora, weights)

    def _moves_output(self, prompt_ids: tuple[int, ...]) -> bool:
        assert self._lora
        ours, base = (self._client.likeliest(model, prompt_ids) for model in (self._lora, self._base))
        return least_change(ours, base) > _ROUNDING[dtype(self._spec.loading.dtype)]

    def _check_users_server(self, prompt_ids: tuple[int, ...]) -> str:
        """The base model's name on the user's server, once that is seen to be set up for this study."""
        where, wanted = f"the vLLM server at {self._config.url}", self._spec.source.name
        base = next(model for model in self._client.models() if not model.get("parent"))
        if not any(names_same_model(served, wanted) for served in (base["id"], base.get("root")) if served):
            raise UserError(f"{where} serves {base.get('root') or base['id']}, not {wanted}")
        cool, warm = ([*self._client.likeliest(base["id"], prompt_ids, each).values()] for each in (0.5, 2.0))
        if cool[0] - cool[-1] < 2 * (warm[0] - warm[-1]):
            raise UserError(f"{where} must be started with --logprobs-mode processed_logprobs")
        return str(base["id"])


def least_change(one: dict[str, float], other: dict[str, float]) -> float:
    """How far some token has moved at least, between two lists of the likeliest. An unlisted one is below the last."""
    sides = ((one, other), (other, one))
    return max(
        value - theirs.get(token, min(theirs.values())) for ours, theirs in sides for token, value in ours.items()
    )


def names_same_model(served: str, wanted: str) -> bool:
    """Whether a server's name for its model is ours. Either may be a Hub name, a Hub snapshot or a plain folder."""
    ours, theirs = _name_parts(wanted), _name_parts(served)
    shared = min(len(ours), len(theirs))
    return ours[-shared:] == theirs[-shared:]


def _name_parts(model: str) -> list[str]:
    """The owner and name of a Hub model, or only the name of a folder, whose parents differ between machines."""
    model = model.casefold().rstrip("/")
    if snapshot := re.search(r"models--([^/]+)/snapshots/[^/]+$", model):
        return snapshot[1].split("--")
    return model.split("/") if re.fullmatch(r"\w[^/]*/[^/]+", model) else [Path(model).name]
