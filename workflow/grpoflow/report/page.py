"""Writes `report.html` and its folder of exports, from the database alone."""

import base64
import hashlib
from importlib import import_module
from pathlib import Path
from typing import Any

import duckdb
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from grpoflow.report import wording
from grpoflow.report.context import Report
from grpoflow.report.cost import dollars
from grpoflow.store.seals import Stored

_TEMPLATES = Path(__file__).with_name("templates")
#: In the page's order, after the summary. Each is a module of `sections`, whose `content` fills its template.
_SECTIONS = {
    "learned": "What was learned",
    "results": "Results",
    "sweeps": "Sweeps",
    "curves": "Curves",
    "completions": "Completions side by side",
    "health": "Reward health",
    "adapters": "Adapter health",
    "spend": "Cost",
    "provenance": "The study",
    "paper": "For a paper",
}
#: The sections of a study with more runs than this start folded.
_UNFOLDED_RUNS = 12


def write_report(database: Path, path: Path, partial: str | None = None) -> None:
    """One file with nothing to fetch, and its charts and tables in the folder of the same name.

    `partial` says what the study still lacks, if it is under way.
    """
    pages = Environment(
        loader=FileSystemLoader(_TEMPLATES), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    pages.filters |= {"dollars": dollars, "duration": wording.duration, "counted": wording.count}

    def render(name: str, **more: object) -> dict[str, Any]:
        content = import_module(f"grpoflow.report.sections.{name}").content(report)
        return {"id": name, "body": Markup(pages.get_template(f"{name}.html.j2").render(content | more))}

    with duckdb.connect(database, read_only=True) as db:
        report = Report(db)
        report.outdated = report.paths(partial) or report.outdated
        sections = [render(section) | {"title": title} for section, title in _SECTIONS.items()]
        sections = [section for section in sections if section["body"].strip()]
        top = render("summary", contents=sections, partial=bool(partial))
    script = (_TEMPLATES / "controls.js").read_text(encoding="utf-8")
    page = pages.get_template("page.html.j2").render(
        source=report.source,
        summary=top["body"],
        sections=sections,
        folded=len(report.runs) > _UNFOLDED_RUNS,
        folder=path.stem,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    report.exports.write(path.with_suffix(""))
    with Stored(path).writing() as draft:
        draft.write_text(page, encoding="utf-8")
