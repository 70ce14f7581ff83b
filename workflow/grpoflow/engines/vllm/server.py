"""A `vllm serve` process that belongs to this job."""

import json
import logging
import os
import tempfile
import time
import uuid
from pathlib import Path

from grpoflow.config.adapters import LoraAdapterConfig
from grpoflow.config.engines import SHARE_ALONE, SHARE_BESIDE_TRAINER, EngineConfig
from grpoflow.engines.spec import EngineSpec, require_vllm
from grpoflow.engines.vllm.client import EngineDown, VllmClient
from grpoflow.errors import UserError
from grpoflow.models import loading
from grpoflow.models.device import require_compiler
from grpoflow.system import gpus
from grpoflow.system.hashing import digest
from grpoflow.system.tether import Tethered

log = logging.getLogger(__name__)

#: What `vllm serve` runs. The command itself fails in builds that are not packaged under the name "vllm".
SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"
BASE_NAME = "base"
_EXTENSION = Path(__file__).with_name("extension")


class VllmServer:
    """Listens on a Unix socket in a private folder: no port to fight over, and no way in for other users."""

    def __init__(self, config: EngineConfig, spec: EngineSpec) -> None:
        self._config, self._spec, self.log_file = config, spec, spec.log_file
        self._python = require_vllm(config)
        self._positions = spec.adapter_config and spec.adapter_config.positions
        #: Whether it gives back its GPU memory between batches, and whether it is sent weights from GPU to GPU.
        self.sleeps = config.sleep and spec.scratch is not None
        self.receives = config.sync == "transfer" and spec.scratch is not None
        require_compiler(self._python)
        self._folder = tempfile.TemporaryDirectory(prefix="grpoflow-vllm-")
        self._socket = Path(self._folder.name, "socket")
        #: A folder on this node for adapters on their way to vLLM.
        self.handover = Path(self._folder.name, "handover")
        self._process: Tethered | None = None
        self.client = VllmClient(self._socket, config.timeout)
        #: Counts its starts, each of which loses the adapters that were loaded.
        self.starts = 0
        self.asleep = False

    @property
    def is_started(self) -> bool:
        """Whether it has been started, and not stopped since."""
        return self._process is not None

    def sleep(self) -> None:
        """Give back the GPU's memory, if `engine.sleep` asks for that."""
        if self.sleeps and self.is_started and not self.asleep:
            self.client.post("/sleep?level=1")
            self.asleep = True

    def wake(self) -> None:
        """Undo `sleep`."""
        if self.asleep:
            self.client.post("/wake_up")
            self.asleep = False

    def start(self, weights: Path, with_lora: bool) -> None:
        """Start, or start again, with these whole weights, and wait until it answers."""
        self.stop()
        self.starts += 1
        log_file, began = self._spec.log_file, time.monotonic()
        log_file.parent.mkdir(parents=True, exist_ok=True)
        with log_file.open("ab") as output:
            self._process = Tethered(self._command(weights, with_lora), self._environment(), output)
        while self._process.running and time.monotonic() - began < self._config.start_timeout:
            try:
                self.client.models()
            except EngineDown:
                time.sleep(0.5)
            else:
                log.info("vLLM started in %.0f s", time.monotonic() - began)
                if self._positions:
                    call = {"method": "limit_lora_to_prompt", "args": list(map(str, self._positions))}
                    self.client.post("/collective_rpc", call)
                return
        what = "was not ready within engine.start_timeout" if self._process.running else "ended while starting"
        self.stop()
        raise UserError(f"vLLM {what}; its log is {log_file}")

    def reload(self, weights: Path) -> None:
        """Put other whole weights into the running engine."""
        self.client.reload_weights(self._plain_path(weights))

    def _plain_path(self, weights: Path) -> Path:
        """A link to a folder, since vLLM reads brackets and stars in a model's path as a pattern.

        The path is part of the key of vLLM's compile cache, so it is the same at every start: one for each base model,
        and one for each job's own whole weights.
        """
        cache = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser().absolute()
        owner = weights if weights == self._spec.source.folder else self._spec.log_file
        link = cache / "grpoflow-models" / digest(str(owner.resolve()))
        link.parent.mkdir(parents=True, exist_ok=True)
        draft = link.with_suffix(f".{uuid.uuid4().hex}")
        draft.symlink_to(weights.resolve())
        return draft.replace(link)

    def stop(self) -> None:
        """End the process, if there is one."""
        if self._process:
            self._process.close()
            self._process, self.asleep = None, False
        self._socket.unlink(missing_ok=True)

    def close(self) -> None:
        """Stop for good."""
        self.stop()
        self.client.close()
        self._folder.cleanup()

    def _command(self, weights: Path, with_lora: bool) -> list[str]:
        config, spec = self._config, self._spec
        options: dict[str, object] = {
            "model": self._plain_path(weights),
            "uds": self._socket,
            "served-model-name": BASE_NAME,
            "tokenizer": spec.source.folder.absolute(),
            "dtype": str(loading.dtype(spec.loading.dtype)).removeprefix("torch."),
            "max-model-len": spec.longest,
            "max-num-seqs": config.batch_size,
            "generation-config": "vllm",
            "logprobs-mode": "processed_logprobs",
        }
        flags = [
            "--disable-uvicorn-access-log",
            *(["--trust-remote-code"] if spec.loading.trust_remote_code else []),
        ]
        if with_lora and isinstance(spec.adapter_config, LoraAdapterConfig):
            options["max-lora-rank"] = spec.adapter_config.vllm_rank
            flags.append("--enable-lora")
        if spec.adapters > 1:  # one slot is left empty on a CPU, for the reason given below
            options["max-loras"] = spec.adapters + (loading.device().type == "cpu")
        if self._positions:
            options["worker-extension-cls"] = "grpoflow_worker.PositionedLora"
            flags.append("--no-enable-prefix-caching")  # what a token computes depends on where its prompt ends
        if self._positions and loading.device().type == "cpu":
            # The CPU kernels give tokens without an adapter the last slot's, so that slot must be empty. They also take
            # only `max-num-seqs` runs of tokens with one adapter, and a request can have three.
            options |= {"max-loras": 2, "max-num-seqs": 3 * config.batch_size}
        if self.receives:
            options["weight-transfer-config"] = json.dumps({"backend": "nccl" if config.own_gpus else "ipc"})
        if loading.device().type == "cuda":
            flags += ["--enable-sleep-mode"] if self.sleeps else []
            share = SHARE_BESIDE_TRAINER if spec.shares_gpu and not config.own_gpus else SHARE_ALONE
            options["gpu-memory-utilization"] = config.memory_share or share
            options["tensor-parallel-size"] = config.own_gpus or 1
        else:
            flags.append("--enforce-eager")  # a CPU has no CUDA graphs, and compiling takes minutes
        pairs = [f"--{name}={value}" for name, value in options.items()]
        return [str(self._python), "-P", "-m", SERVER_MODULE, *pairs, *flags, *config.args]

    def _environment(self) -> dict[str, str]:
        defaults = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
        if loading.device().type == "cpu":
            defaults["VLLM_CPU_KVCACHE_SPACE"] = "2"
        # vLLM must not take itself for one of the trainer's processes, nor see keys that it has no use for.
        hidden = (
            "RANK",
            "LOCAL_RANK",
            "WORLD_SIZE",
            "LOCAL_WORLD_SIZE",
            "MASTER_",
            "TORCHELASTIC_",
            "WANDB_",
            "HF_TOKEN",
            "VLLM_API_KEY",
        )
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
        own = gpus.spare() if self._spec.shares_gpu else gpus.visible() + gpus.spare()
        if self._config.own_gpus and loading.device().type == "cuda" and len(own) < self._config.own_gpus:
            raise UserError(f"engine.gpus: the server needs {self._config.own_gpus} GPUs of its own and has {len(own)}")
        if self._positions:  # the extension is written for the first model runner
            path = [str(_EXTENSION), *filter(None, [inherited.get("PYTHONPATH")])]
            inherited |= {"PYTHONPATH": os.pathsep.join(path), "VLLM_USE_V2_MODEL_RUNNER": "0"}
        if self.receives:  # IPC handles arrive pickled, through a socket that only this user can open
            inherited["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
        beside = gpus.visible()[int(os.environ.get("LOCAL_RANK", 0)) :][:1]
        return {
            **defaults,
            **inherited,
            "PATH": os.pathsep.join([str(self._python.parent), *os.get_exec_path()]),
            "CUDA_VISIBLE_DEVICES": ",".join(own if self._config.own_gpus else beside),
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_SERVER_DEV_MODE": "1",  # for reloading whole weights, and for sleep
        }
