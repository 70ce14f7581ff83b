"""The report's charts: Vega-Lite specifications, drawn as SVG that needs no script.

Fields have fixed names and nothing of a study goes into an expression, so its text can only be drawn as text.
"""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import vl_convert

from grpoflow.report.sql import Rows

Spec = dict[str, Any]

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its pale yellow. Five of Tol's follow.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000"]
_COLOURS += ["#999933", "#AA4499", "#44BB99", "#CC3311", "#888888"]
_DASHES = [[1, 0], [6, 3], [1.5, 2.5], [8, 2, 2, 2], [12, 3], [3, 6]]
_GREY, _RED = "#57606a", "#B3400A"
_HALO: Spec = {"stroke": "white", "strokeWidth": 4, "strokeJoin": "round"}
_CROSS = "M-1,-1L1,1M1,-1L-1,1"
_WIDTH, _HEIGHT, _MARKED_POINTS, _TITLE_CHARACTERS = 280, 170, 12, 46
_SHORT_LABEL = "datum.value && abs(datum.value) < 1e-4 ? format(datum.value, '.2~e') : datum.label"
_STEP_AXIS: Spec = {"format": ",d", "labelExpr": "datum.value % 1 ? '' : datum.label"}
_CONFIG = {
    # Text is laid out in the first of these. The padding allows for a reader's wider font.
    "font": "Liberation Sans, Arial, Helvetica, sans-serif",
    "padding": {"left": 8, "right": 12, "top": 5, "bottom": 5},
    "axisQuantitative": {"labelExpr": _SHORT_LABEL},
    "aria": False,
    "view": {"stroke": None},
    "title": {"anchor": "start", "fontSize": 13, "subtitleFontSize": 11, "subtitleColor": _GREY},
    "axis": {"labelFontSize": 11, "titleFontWeight": "normal", "gridColor": "#eceff2", "tickCount": 5},
    "axisY": {"titlePadding": 12},
    "axisX": {"labelFlush": False, "labelSeparation": 6},
    "legend": {"orient": "bottom", "labelFontSize": 11, "labelLimit": 0, "symbolLimit": 0, "columnPadding": 22},
}


def draw(spec: Spec, rows: Rows) -> str:
    """The SVG of a specification."""
    whole = {"width": _WIDTH, "height": _HEIGHT, **spec, "data": {"values": rows}, "config": _CONFIG}
    lines = textwrap.wrap(spec["title"]["text"], _TITLE_CHARACTERS, break_on_hyphens=False)
    whole["title"] = spec["title"] | {"text": lines}
    return vl_convert.vegalite_to_svg(whole, allowed_base_urls=[])


def curve(title: str, arms: Sequence[str], counts: Mapping[str, int], stops: Rows, levels: Mapping[str, float]) -> Spec:
    """Each `arm`'s `value` by `step`, in a band from `low` to `high`, with crosses at `stops` and labelled `levels`.

    `counts` has the number of rows of each arm that is drawn.
    """
    series = _series("arm", arms, list(counts))
    x = _number("step", "step", axis=_STEP_AXIS, scale={"nice": False})
    y, fill = _number("value", textwrap.shorten(title.rpartition(", ")[0] or title, 36)), _fill("arm", arms)
    opacity = 0.15 if len(arms) <= 5 else 0.07
    layers = [
        _layer("area", {"opacity": opacity}, x=x, y=y | {"field": "low"}, y2={"field": "high"}, fill=fill),
        _layer("line", {"strokeWidth": 1.6}, x=x, y=y, **series),
    ]
    if min(counts.values()) <= _MARKED_POINTS:
        layers.append(_layer("circle", {"opacity": 1, "size": 22}, x=x, y=y, fill=fill))
    if stops:
        marks = {"x": x, "y": {"value": 0}, "stroke": series["stroke"]}
        layers.append(_layer("rule", {"opacity": 0.5}, stops, x=x, **series))
        layers.append(_layer("point", {"shape": _CROSS, "size": 70, "opacity": 1}, stops, **marks))
    if rows := [{"label": label, "value": value} for label, value in levels.items()]:
        layers.append(_layer("rule", {"color": _GREY, "strokeDash": [2, 3]}, rows, y=y))
        style = {"align": "right", "dy": -6, "color": _GREY, "x": "width"}
        layers += [_layer("text", style | halo, rows, y=y, text={"field": "label"}) for halo in (_HALO, {})]
    return _chart(title, layers, "Line: mean of seeds. Band: their range." + " Cross: a stop." * bool(stops))


def trade_off(title: str, arms: Sequence[str], shown: Sequence[str], y_title: str) -> Spec:
    """Each `arm`'s path through `x` and `y` in order of `step`, with a `label` where there is one."""
    free = {"zero": False, "padding": 20}
    place = {"x": _number("x", "deviation", scale=free), "y": _number("y", y_title, scale=free)}
    fill = _fill("arm", arms)
    layers = [
        _layer("line", {"strokeWidth": 1.6}, order={"field": "step"}, **place, **_series("arm", arms, shown)),
        _layer("circle", {"opacity": 1, "size": 30}, fill=fill, **place),
        _layer("text", {"dx": 5, "dy": -7, "align": "left"}, text={"field": "label"}, **place),
    ]
    return _chart(title, layers) | {"height": 260}


def pass_at_k(title: str, arms: Sequence[str], shown: Sequence[str], ks: Sequence[int]) -> Spec:
    """Each `arm`'s `value` by `k`, on a logarithmic axis."""
    x = _number("k", "k", scale={"type": "log", "base": 2, "nice": False}, axis={"values": ks, "format": "d"})
    layers = [
        _layer("line", {"strokeWidth": 1.6}, x=x, y=_number("value", "pass@k"), **_series("arm", arms, shown)),
        _layer("circle", {"opacity": 1, "size": 22}, x=x, y=_number("value", "pass@k"), fill=_fill("arm", arms)),
    ]
    return _chart(title, layers)


def forest(title: str, margin: float | None, seeds: Rows | None = None) -> Spec:
    """Each `contrast`'s `estimate` from `low` to `high`, against 0 and any margin, with a tick for each of `seeds`."""
    y = {"field": "row", "type": "ordinal", "axis": None, "scale": {"padding": 0.6}}
    caption = "with 95% intervals" + (f"; the dashed line is the margin of {abs(margin):g}" if margin else "")
    x = _number("estimate", caption, scale={"zero": True, "padding": 12})
    label = {"align": "left", "x": 2, "dy": -13}
    layers = [_layer("rule", {"color": "#8c959f"}, [{"estimate": 0}], x=x)]
    if margin:
        layers.append(_layer("rule", {"color": _RED, "strokeDash": [4, 3]}, [{"estimate": -margin}], x=x))
    if seeds:
        layers.append(_layer("tick", {"color": _GREY, "size": 11, "opacity": 1}, seeds, x=x, y=y))
    layers += [
        _layer("rule", {"strokeWidth": 2, "color": _COLOURS[0]}, x=x | {"field": "low"}, x2={"field": "high"}, y=y),
        _layer("circle", {"size": 60, "opacity": 1, "color": _COLOURS[0]}, x=x, y=y),
        *(_layer("text", label | halo, y=y, text={"field": "contrast"}) for halo in (_HALO, {})),
    ]
    return _chart(title, layers, "Dot: mean of seeds. Tick: one seed.") | {"width": _WIDTH + 30, "height": {"step": 38}}


def sweep(
    title: str, setting: str, metric: str, values: Sequence[Any], lines: Sequence[str], notes: Mapping[Any, str]
) -> Spec:
    """Each `line`'s `value` by `swept`, from `low` to `high`, with a ring round the `best` and `notes` at the foot."""
    axis = {"labelAngle": 0 if sum(len(str(value)) for value in values) < 36 else -30, "labelLimit": 0}
    x: Spec = {"field": "swept", "type": "ordinal", "title": setting, "scale": {"domain": values}, "axis": axis}
    if not isinstance(values[0], str):
        scale = {"type": "log" if 0 < 10 * min(values) <= max(values) else "linear", "zero": False, "nice": False}
        ticks = axis | {"values": values, "format": "~g", "labelOverlap": "greedy", "labelFlush": False}
        x |= {"type": "quantitative", "scale": scale | {"padding": 28}, "axis": ticks}
    y = _number("value", metric, scale={"zero": False, "padding": 32})
    series = _series("line", lines, lines if len(lines) > 1 else [])
    fill = _fill("line", lines)
    best = {"transform": [{"filter": "datum.best"}]}
    note = {"y": "height", "dy": -15, "color": _RED, "fontSize": 10, "lineBreak": ", "}
    layers = [
        _layer("rule", {"opacity": 0.6}, x=x, y=y | {"field": "low"}, y2={"field": "high"}, stroke=series["stroke"]),
        _layer("line", {"strokeWidth": 1.6}, x=x, y=y, **series),
        _layer("circle", {"opacity": 1, "size": 40}, x=x, y=y, fill=fill),
        _layer("point", {"size": 240, "color": "black", "opacity": 1}, x=x, y=y) | best,
        _layer("text", {"dx": 11, "dy": -9, "align": "left", "text": "best"}, x=x, y=y) | best,
        _layer("text", note, [{"swept": value, "note": notes[value]} for value in values], x=x, text={"field": "note"}),
    ]
    return _chart(title, layers, "Dot: mean of seeds. Bar: their range.") | {"height": 200}


def heat_map(title: str, layers: Sequence[str]) -> Spec:
    """The `norm` of each `layer` from step `start` to `end`."""
    x = _number("start", "step", axis=_STEP_AXIS | {"grid": False}, scale={"nice": False})
    every = -(-len(layers) // 16)
    labelled = [name for name in layers if not name.isdecimal() or int(name) % every == 0]
    y = {"field": "layer", "type": "ordinal", "scale": {"domain": layers}, "axis": {"values": labelled}}
    legend = {"gradientLength": 200, "gradientThickness": 8, "format": ".3~g"}
    colour = _number("norm", scale={"scheme": "viridis", "zero": True}, legend=legend)
    cells = _layer("rect", {}, x=x, x2={"field": "end"}, y=y, color=colour)
    return _chart(title, [cells]) | {"width": _WIDTH - 40, "height": max(40, min(14 * len(layers), 220))}


def _chart(title: str, layers: list[Spec], key: str = "") -> Spec:
    return {"title": {"text": title, "subtitle": key}, "layer": layers}


def _layer(mark: str, style: Spec, rows: Rows | None = None, /, **encoding: Spec) -> Spec:
    return {"mark": {"type": mark, **style}, "encoding": encoding, **({"data": {"values": rows}} if rows else {})}


def _number(field: str, title: str | None = None, **more: Spec) -> Spec:
    return {"field": field, "type": "quantitative", "title": title, "scale": {"zero": False}, **more}


def _fill(field: str, names: Sequence[str]) -> Spec:
    """The colours of `_series`. With the very same domain, Vega-Lite would merge the legends and hide both."""
    scale = {"domain": [*names, None], "range": [*islice(cycle(_COLOURS), len(names)), _GREY]}
    return {"field": field, "type": "nominal", "legend": None, "scale": scale}


def _series(field: str, names: Sequence[str], shown: Sequence[str]) -> dict[str, Spec]:
    """A colour for each name, and other dashes for every seven, with one legend for those that are `shown`."""
    dashes = [_DASHES[index // 7 % len(_DASHES)] for index in range(len(names))]
    columns = max(1, 320 // (40 + 6 * max(map(len, shown or names))))
    symbol = {"symbolType": "stroke", "symbolSize": 650, "symbolStrokeWidth": 2.2, "symbolOpacity": 1, "clipHeight": 12}
    legend = {"values": shown, "columns": columns, **symbol} if shown else None
    shared = {"field": field, "type": "nominal", "title": None, "legend": legend}
    return {
        "stroke": shared | {"scale": {"domain": names, "range": _COLOURS}},
        "strokeDash": shared | {"scale": {"domain": names, "range": dashes}},
    }
