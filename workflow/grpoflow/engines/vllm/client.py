"""The few requests that grpoflow makes of a vLLM server."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

import httpx2

from grpoflow.core.records import Request, Sampling
from grpoflow.errors import UserError

_RESET_ATTEMPTS, _RESET_PAUSE = 20, 0.25


class EngineDown(Exception):
    """vLLM has died, or has not answered in time."""


class VllmClient:
    """Speaks to a server at a URL, or on a Unix socket."""

    def __init__(self, address: str | Path, timeout: float, key: str | None = None) -> None:
        self._key = key
        unlimited = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        socket = str(address) if isinstance(address, Path) else None
        self._http = httpx2.Client(
            base_url="http://localhost" if socket else str(address).rstrip("/").removesuffix("/v1"),
            transport=httpx2.HTTPTransport(uds=socket, limits=unlimited),  # which also keeps proxies out
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=timeout,
        )

    def close(self) -> None:
        """Drop the connections."""
        self._http.close()

    def models(self) -> list[dict[str, Any]]:
        """The base model and the adapters that the server has."""
        return list(self._call("GET", "/v1/models").json()["data"])

    def complete(self, model: str, request: Request, sampling: Sampling) -> tuple[list[int], list[float]]:
        """One completion's tokens and their log-probabilities, under the distribution that was sampled from."""
        choice = self._complete(
            model,
            request,
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            stop_token_ids=sorted(sampling.stop_ids),
            logprobs=0,
        )
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def likeliest(self, model: str, prompt_ids: tuple[int, ...], temperature: float = 1.0) -> dict[str, float]:
        """The log-probabilities of the five likeliest next tokens, from the highest."""
        choice = self._complete(model, Request(prompt_ids, 0), max_tokens=1, temperature=temperature, logprobs=5)
        return dict(Counter(choice["logprobs"]["top_logprobs"][0]).most_common(5))

    def load_lora(self, name: str, folder: Path) -> None:
        """Add an adapter. vLLM keys its prefix cache by the name, so no name may serve two contents."""
        self._call("POST", "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder.absolute())})

    def unload_lora(self, name: str) -> None:
        """Remove an adapter."""
        self._call("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    def reload_weights(self, folder: Path) -> None:
        """Read whole weights into the running engine, and forget what the old ones computed."""
        arguments = {"weights_path": str(folder.absolute())}
        self._call("POST", "/collective_rpc", {"method": "reload_weights", "kwargs": arguments})
        self.forget_prefixes()

    def forget_prefixes(self) -> None:
        """Empty the prefix cache. vLLM declines while a request still holds a part of it."""
        for _ in range(_RESET_ATTEMPTS):
            if self._call("POST", "/reset_prefix_cache").json()["success"]:
                return
            time.sleep(_RESET_PAUSE)
        raise EngineDown("it kept the prefix cache of the old weights")

    def post(self, path: str, body: object = None) -> None:
        """Call one of the routes that control the engine."""
        self._call("POST", path, body)

    def _complete(self, model: str, request: Request, **settings: object) -> Any:
        # A server may take defaults for these from the model's generation config.
        whole = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        body = {"model": model, "prompt": request.prompt_ids, "seed": request.seed, **whole, **as_ids, **settings}
        return self._call("POST", "/v1/completions", body).json()["choices"][0]

    def _call(self, method: str, path: str, body: object = None) -> httpx2.Response:
        try:
            response = self._http.request(method, path, json=body)
        except httpx2.TransportError as error:
            raise EngineDown(f"{type(error).__name__} on {path}") from None
        if response.is_success:
            return response
        text = response.text.replace(self._key, "[key]") if self._key else response.text
        message = f"HTTP {response.status_code} on {path}: {' '.join(text.split())[:400]}"
        raise EngineDown(message) if response.is_server_error else UserError(f"vLLM answered {message}")
