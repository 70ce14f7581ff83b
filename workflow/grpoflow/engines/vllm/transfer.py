"""Sends whole weights through vLLM's weight-transfer interface: by CUDA IPC on one GPU, and by NCCL across several."""

import base64
import pickle
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from grpoflow.engines.vllm.client import VllmClient
from grpoflow.errors import UserError
from grpoflow.models import loading
from grpoflow.system.machine import free_port

#: Weights go in chunks of about this size, so that their bfloat16 copies need little of the trainer's GPU.
_CHUNK_BYTES = 2**29


class _Channel(Protocol):
    def send(self, described: dict[str, Any], tensors: list[Tensor]) -> None:
        """Have vLLM load these tensors, whose names, types and shapes are `described`."""


def require_transfer(model: Any, server_gpus: int) -> None:
    """Refuse, before vLLM starts, a set-up in which weights could not be sent."""
    if not torch.cuda.is_available():
        raise UserError("engine.sync: transfer needs a GPU; use in_place")
    if not loading.is_plain_decoder(model):  # others' parameters have different names in memory and on disk
        raise UserError("engine.sync: transfer needs a Llama or Qwen model; use in_place")
    if server_gpus and not find_spec("vllm"):
        raise UserError("engine.sync: transfer to a server needs vLLM in grpoflow's own environment; use in_place")


class WeightSender:
    """The trainer's end, for one start of vLLM. `server_gpus` is 0 for a vLLM on the trainer's own GPU."""

    def __init__(self, client: VllmClient, server_gpus: int, dtype: torch.dtype) -> None:
        self._client, self._dtype = client, dtype
        self._channel: _Channel = _Nccl(client, server_gpus) if server_gpus else _Ipc(client)

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Replace vLLM's weights, and have it forget what the old ones computed."""
        self._client.post("/start_weight_update")
        for chunk in self._chunks(weights):
            described = {
                "names": list(chunk),
                "dtype_names": [str(self._dtype).removeprefix("torch.")] * len(chunk),
                "shapes": [list(tensor.shape) for tensor in chunk.values()],
            }
            self._channel.send(described, list(chunk.values()))
        self._client.post("/finish_weight_update")
        self._client.forget_prefixes()

    def _chunks(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        chunk: dict[str, Tensor] = {}
        for name, weight in weights:
            chunk[name] = weight.to(loading.device(), self._dtype).contiguous()
            if sum(tensor.nbytes for tensor in chunk.values()) >= _CHUNK_BYTES:
                yield chunk
                chunk = {}
        if chunk:
            yield chunk


def ipc_handles(tensors: list[Tensor]) -> list[dict[str, Any]]:
    """What lets another process on this GPU read each tensor in place, by the GPU's UUID."""
    torch.cuda.synchronize()
    card = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    return [{card: reduce_tensor(tensor)[1]} for tensor in tensors]


class _Ipc:
    def __init__(self, client: VllmClient) -> None:
        self._client = client
        client.post("/init_weight_transfer_engine", {"init_info": {}})

    def send(self, described: dict[str, Any], tensors: list[Tensor]) -> None:
        handles = base64.b64encode(pickle.dumps(ipc_handles(tensors))).decode()
        self._client.post("/update_weights", {"update_info": described | {"ipc_handles_pickled": handles}})


def join_nccl(meeting: dict[str, Any]) -> Any:
    """A communicator with vLLM's workers, in which the trainer has rank 0."""
    return import_module("vllm.distributed.weight_transfer.nccl_common").trainer_init(meeting)


class _Nccl:
    """Each request returns only once the trainer has done its half, so it is made from another thread."""

    def __init__(self, client: VllmClient, server_gpus: int) -> None:
        self._client, self._requests = client, ThreadPoolExecutor(1)
        meeting = {"master_address": "127.0.0.1", "master_port": free_port(), "world_size": 1 + server_gpus}
        body = {"init_info": meeting | {"rank_offset": 1}}
        joined = self._requests.submit(client.post, "/init_weight_transfer_engine", body)
        self._group = join_nccl(meeting)
        joined.result()

    def send(self, described: dict[str, Any], tensors: list[Tensor]) -> None:
        loaded = self._requests.submit(self._client.post, "/update_weights", {"update_info": described})
        for tensor in tensors:
            self._group.broadcast(tensor, src=0)
        loaded.result()
