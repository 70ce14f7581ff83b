"""Settings of the two judges, and the format of the embedded judge's weights."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, model_validator

from grpoflow.config.block import ENVIRONMENT_NAME, Block, check_address, default_kind, invalid
from grpoflow.config.stages import (
    BY_CONTENT,
    NOTHING,
    REPORT,
    SCORING,
)

_OWN_REQUEST_FIELDS = {"model", "messages", "stream", "n", "temperature", "response_format"}


class EmbeddedJudgeConfig(Block):
    """A small fitted scorer that runs in the job and needs no key."""

    kind: Annotated[Literal["embedded"], SCORING] = "embedded"
    """The default judge."""
    weights: Annotated[str | None, SCORING | BY_CONTENT] = None
    """A file written by `scripts/fit_judge.py`. Unset: the shipped weights."""


class ApiJudgeConfig(Block):
    """A model behind the OpenAI chat protocol."""

    kind: Annotated[Literal["api"], SCORING]
    """OpenAI, OpenRouter, or a server of your own."""
    model: Annotated[str, SCORING] = Field(min_length=1)
    """The model's name at the provider."""
    base_url: Annotated[str, NOTHING] = "https://api.openai.com/v1"
    """The provider's address, up to `/chat/completions`."""
    provider: Annotated[str | None, SCORING] = Field(None, min_length=1)
    """A name to use in place of `base_url` in cache and run keys, so that the server's address can change without
    buying verdicts again."""
    api_key_env: Annotated[str | None, NOTHING] = Field("OPENAI_API_KEY", pattern=ENVIRONMENT_NAME)
    """The name of the environment variable that holds the key. `null` for a server that needs none."""
    rubric: Annotated[str | None, SCORING | BY_CONTENT] = None
    """A Jinja template with `{{ prompt }}` and `{{ completion }}`. Unset: the shipped story rubric."""
    structured: Annotated[bool, SCORING] = False
    """Ask the provider to hold the reply to the verdict's JSON schema."""
    temperature: Annotated[float | None, SCORING] = Field(0.0, ge=0, le=2)
    """The judge's temperature. `null` sends none, as reasoning models require."""
    max_tokens: Annotated[int, SCORING] = Field(300, ge=1)
    """The most tokens of the judge's reply, reasoning included."""
    max_tokens_field: Annotated[Literal["max_completion_tokens", "max_tokens"], SCORING] = "max_completion_tokens"
    """The request field that carries the cap. Some servers know only the older `max_tokens`."""
    extra: Annotated[dict[str, JsonValue], SCORING] = {}
    """More fields for the request's body, such as `reasoning_effort`."""
    concurrency: Annotated[int, NOTHING] = Field(12, ge=1, le=512)
    """Calls in flight at once, per job."""
    requests_per_minute: Annotated[float | None, NOTHING] = Field(None, gt=0)
    """The most calls that one job sends in a minute. Unset: no limit."""
    timeout: Annotated[float, NOTHING] = Field(60.0, gt=0)
    """Seconds to wait for the provider."""
    retries: Annotated[int, NOTHING] = Field(6, ge=0, le=100)
    """Further attempts after server errors, timeouts and dropped connections."""
    rate_limit_wait: Annotated[float, NOTHING] = Field(1800.0, ge=0)
    """Rate-limited calls are slowed and sent again. The job stops once none has been accepted for this many seconds."""
    verdict_retries: Annotated[int, NOTHING] = Field(2, ge=0, le=100)
    """Further attempts after replies that hold no usable verdict."""
    backoff: Annotated[float, NOTHING] = Field(1.0, ge=0)
    """Seconds before the first retry. The wait doubles each time, up to a minute."""
    min_coverage: Annotated[float, NOTHING] = Field(0.8, gt=0, le=1)
    """The least share of recent completions that must get a verdict. Below it the job stops."""
    price_in: Annotated[float | None, REPORT] = Field(None, ge=0)
    """Dollars per million input tokens."""
    price_cached: Annotated[float | None, REPORT] = Field(None, ge=0)
    """Dollars per million input tokens that the provider had cached. Unset: `price_in`."""
    price_out: Annotated[float | None, REPORT] = Field(None, ge=0)
    """Dollars per million output tokens, reasoning included."""
    budget_usd: Annotated[float | None, NOTHING] = Field(None, ge=0)
    """The most that the whole study may spend, over all its judges, jobs and earlier attempts. A study with a
    [paid judge](../docs/judges.md#the-budget) must set it."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_address("base_url", self.base_url)
        if self.price_in is None and (self.price_out is not None or self.price_cached is not None):
            raise invalid("price_in", "is missing; set price_in and price_out together")
        if self.price_out is None and self.price_in is not None:
            raise invalid("price_out", "is missing; set price_in and price_out together")
        if owned := sorted(self.extra.keys() & (_OWN_REQUEST_FIELDS | {self.max_tokens_field})):
            raise invalid(f"extra.{owned[0]}", "grpoflow sets this field itself")
        return self

    @property
    def source(self) -> str:
        """Who serves the model, as keys and the ledger name it."""
        return self.provider or self.base_url.rstrip("/")

    @property
    def is_paid(self) -> bool:
        """A judge without prices is taken to be paid, unless it takes no key or runs on this machine."""
        if self.prices:
            return any(self.prices)
        return bool(self.api_key_env) and urlsplit(self.base_url).hostname not in ("localhost", "127.0.0.1", "::1")

    @property
    def prices(self) -> tuple[float, float, float] | None:
        """Dollars per million fresh input, cached input and output tokens."""
        if self.price_in is None or self.price_out is None:
            return None
        cached = self.price_in if self.price_cached is None else self.price_cached
        return self.price_in, cached, self.price_out


JudgeConfig = Annotated[EmbeddedJudgeConfig | ApiJudgeConfig, Field(discriminator="kind"), default_kind("embedded")]


class Term(Block):
    """A feature's weight. The feature is first held within limits, past which pushing it gains nothing."""

    feature: Literal["relevance", "copying", "variety", "repetition", "word_length", "surprisal", "length"]
    low: float
    high: float
    weight: float


class JudgeWeights(Block):
    """What the embedded judge has learned; `judge/embedded.py` says how each number is used."""

    format: Literal[1, 2]
    credit: str
    embedder: str
    language_model: str
    #: From format 2, `embedding` weighs the mean state of this model after so many layers, and not the embedder's.
    encoder: str | None = None
    layers: int | None = Field(None, ge=1)
    embedding: list[float]
    terms: list[Term]
    #: Without these, each study sets the scale on its own start model.
    center: float | None = None
    spread: float | None = Field(None, gt=0)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        for one, other in (("encoder", "layers"), ("center", "spread")):
            if (getattr(self, one) is None) != (getattr(self, other) is None):
                raise invalid(one, f"{one} and {other} go together")
        return self

    @property
    def models(self) -> dict[str, str]:
        """The pretrained models that the judge runs, by their roles."""
        return self.model_dump(include={"embedder", "language_model", "encoder"}, exclude_none=True)

    @property
    def numbers(self) -> dict[str, JsonValue]:
        """All that decides a score, apart from the models."""
        return self.model_dump(exclude={"credit", *self.models}, exclude_none=True)
