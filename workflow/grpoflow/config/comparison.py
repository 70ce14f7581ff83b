"""Settings of what is compared, over which seeds, and what decides it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from grpoflow.config.block import Block, invalid
from grpoflow.config.stages import (
    REPORT,
)

Seed = Annotated[int, Field(ge=0, lt=2**31)]


class SeedRange(Block):
    """Seeds that are added until each contrast is settled. Fix these before the runs, as they set each test's level."""

    AFFECTS = REPORT

    min: int = Field(3, ge=3, le=100)
    """The seeds that every arm gets before the first look at the contrasts."""
    max: int = Field(ge=3, le=100)
    """The most seeds that an arm gets."""
    step: int = Field(1, ge=1)
    """The seeds added between two looks. Fewer looks leave each a less strict level, and fill a shared job better."""
    start: int = Field(1, ge=0, lt=2**31 - 100)
    """The first seed."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.max < self.min:
            raise invalid("max", f"must be at least min ({self.min})")
        return self

    @property
    def looks(self) -> list[int]:
        """The number of seeds at each look."""
        return [*range(self.min, self.max, self.step), self.max]


def _form(given: Any) -> str:
    return "range" if isinstance(given, dict | SeedRange) else "list"


Seeds = Annotated[
    Annotated[list[Seed], Field(min_length=1), Tag("list")] | Annotated[SeedRange, Tag("range")], Discriminator(_form)
]


class TuningConfig(Block):
    """How each sweep's best arm is chosen."""

    AFFECTS = REPORT

    seeds: list[Seed] = []
    """Seeds for the sweeps alone. After each, the points that are plainly worse on validation are dropped. Only the
    best point then trains with the study's own seeds. Unset: every point trains with the study's seeds."""


class Contrast(Block):
    """One comparison between two arms."""

    AFFECTS = REPORT

    arm: str
    """The arm under test."""
    baseline: str
    """The arm that it is compared with. Either may be `other.yaml:arm`, an arm of a study with the same `store`."""


class ComparisonConfig(Block):
    """What decides a contrast. Declare it before the study runs."""

    AFFECTS = REPORT

    metric: str | None = Field(None, min_length=1)
    """The main metric. Unset: `deviation` for stories, `reward` for `custom` and `env`, else `accuracy`."""
    better: dict[str, Literal["higher", "lower"]] = {}
    """Which way is better, by metric, as in `{error_rate: lower}`. Unset: lower for lengths, failures, `kl` and a
    reward with a negative weight, and else higher."""
    quality_metric: str = Field("quality", min_length=1)
    """The metric that a winner must not lose, in a study that measures it."""
    margin: float | None = Field(None, ge=0)
    """The non-inferiority margin: an arm wins only if its interval rules out a greater loss in `quality_metric`. Unset:
    5% of the metric's range, such as 0.5 for `quality` and 0.05 for `accuracy`, or else of the baseline's mean."""
    equivalence: float | None = Field(None, gt=0)
    """A difference in the main metric that is too small to matter. A contrast whose interval lies within this of 0 is
    `equivalent`."""
