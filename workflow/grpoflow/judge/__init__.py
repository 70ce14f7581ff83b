"""Judges, and the cache, ledger and budget behind them."""

from grpoflow.config.judges import ApiJudgeConfig, JudgeConfig
from grpoflow.judge.interface import Caller, Judge, JudgeStopped
from grpoflow.planning.shared import Shared
from grpoflow.store.layout import Store

__all__ = ["Caller", "Judge", "JudgeStopped", "build_judge"]


def build_judge(store: Store, config: JudgeConfig, caller: Caller, shared: Shared | None = None) -> Judge:
    """The judge that `config` describes. Each kind's libraries are imported only when it is used."""
    if isinstance(config, ApiJudgeConfig):
        from grpoflow.judge.api import ApiJudge

        return ApiJudge(store, config, caller, shared or Shared())
    from grpoflow.judge.embedded import EmbeddedJudge

    return EmbeddedJudge(store, config, caller, shared or Shared())
