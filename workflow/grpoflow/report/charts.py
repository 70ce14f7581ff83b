"""The report's charts, as SVG that needs no script."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import vl_convert

from grpoflow.report.sql import Rows

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its pale yellow.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000"]
_DASHES = [[1, 0], [6, 3], [2, 2]]


def colour_of(arms: Sequence[str]) -> dict[str, str]:
    """Each arm's colour."""
    return {arm: _COLOURS[index % len(_COLOURS)] for index, arm in enumerate(arms)}


def curve(rows: Rows, arms: Sequence[str], title: str, points: bool) -> str:
    """Each arm's `value` by `step`, in a band from `low` to `high`."""
    base = _base(arms).encode(x=alt.X("step:Q", axis=alt.Axis(tickMinStep=1, format="d"), scale=alt.Scale(nice=False)))
    free = alt.Scale(zero=False)
    band = base.mark_area(opacity=0.15).encode(y=alt.Y("low:Q", title=None, scale=free), y2="high:Q")
    line = base.mark_line(point=points).encode(y=alt.Y("value:Q", title=None, scale=free), strokeDash=_dashes(arms))
    return _svg(alt.layer(band, line), rows, title, 290, 170)


def trade_off(rows: Rows, arms: Sequence[str]) -> str:
    """Each arm's path through `quality` and `deviation`, with each checkpoint's step beside it."""
    free = alt.Scale(zero=False, padding=24)
    base = _base(arms).encode(x=alt.X("deviation:Q", scale=free), y=alt.Y("quality:Q", scale=free))
    path = base.mark_line(point=True).encode(order="step:Q", strokeDash=_dashes(arms))
    labels = base.mark_text(dx=11, dy=-8).encode(text="step:Q")
    return _svg(alt.layer(path, labels), rows, "Quality against diversity, by step", 480, 300)


def _base(arms: Sequence[str]) -> Any:
    scale = alt.Scale(domain=list(arms), range=list(colour_of(arms).values()))
    legend = alt.Legend(
        orient="bottom", title=None, columns=4, symbolType="stroke", symbolOpacity=1, symbolStrokeWidth=3
    )
    return alt.Chart(alt.NamedData("rows")).encode(color=alt.Color("arm:N", scale=scale, legend=legend))


def _dashes(arms: Sequence[str]) -> Any:
    dashes = [_DASHES[index // len(_COLOURS) % len(_DASHES)] for index in range(len(arms))]
    return alt.StrokeDash("arm:N", scale=alt.Scale(domain=list(arms), range=dashes), legend=None)


def _svg(chart: Any, rows: Rows, title: str, width: int, height: int) -> str:
    spec = chart.properties(title=title, width=width, height=height).configure_view(stroke=None).to_dict()
    return vl_convert.vegalite_to_svg({**spec, "datasets": {"rows": rows}})
