"""What a reward channel is given, and the rules that the judged channels share."""

from dataclasses import dataclass

import numpy as np

from grpoflow.core.records import Completion, Floats, Mask
from grpoflow.rewards.statistics import failure_value
from grpoflow.system.hashing import derive_seed


@dataclass(frozen=True)
class ChannelScores:
    """One channel's values for a group, one for each completion."""

    #: What training rewards. NaN marks a completion on which the judge gave no verdict.
    rewarded_G: Floats
    #: The value before caps and floors, where those apply, and NaN for a completion that was not measured.
    measured_G: Floats | None = None


@dataclass(frozen=True)
class JudgedGroup:
    """A group after its gates and its judge. G counts its completions, and N those that passed and have a verdict."""

    completions: list[Completion]
    failed_G: Mask
    #: The N completions.
    rated_G: Mask
    #: Those below the quality threshold, or, in an arm without a judge, the wrong answers.
    poor_G: Mask
    #: The judge's scores. All 0 in an arm without a judge.
    quality_N: Floats
    #: Unit rows. They have no columns in an arm without an embedder.
    embeddings_ND: Floats

    @property
    def texts_N(self) -> list[str]:
        """The answers that passed and have a verdict."""
        return [completion.answer for completion, rated in zip(self.completions, self.rated_G, strict=True) if rated]

    def with_failures_lowest(self, measured_N: Floats) -> ChannelScores:
        """Reward the measured values, and put each failed completion strictly below them."""
        return self._scores(measured_N, measured_N, gap_when_tied=1.0)

    def as_diversity(self, measured_N: Floats | None, shuffle: bool) -> ChannelScores:
        """Reward diversity, capped at the mean for poor completions. None stands for too few to compare."""
        measured_N = np.full(len(self.quality_N), np.nan) if measured_N is None else measured_N
        rewarded_N = np.nan_to_num(measured_N)
        if rewarded_N.size:
            rewarded_N = np.where(self.poor_G[self.rated_G], np.minimum(rewarded_N, rewarded_N.mean()), rewarded_N)
        if shuffle:
            rewarded_N = np.random.default_rng(derive_seed("shuffle", self.texts_N)).permutation(rewarded_N)
        return self._scores(rewarded_N, measured_N, gap_when_tied=0.0)

    def _scores(self, rewarded_N: Floats, measured_N: Floats, gap_when_tied: float) -> ChannelScores:
        rewarded_G, measured_G = np.full((2, len(self.completions)), np.nan)
        rewarded_G[self.rated_G], measured_G[self.rated_G] = rewarded_N, measured_N
        rewarded_G[self.failed_G] = failure_value(rewarded_N, gap_when_tied)
        return ChannelScores(rewarded_G, measured_G)
