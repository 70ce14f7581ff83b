"""The report in Chromium, opened from disk."""

import csv
import shutil

import pytest
from playwright.sync_api import sync_playwright

from grpoflow.report.page import write_report
from harness import require
from synthetic import Arm, Study, sweeps

MARKUP = "=</text></svg><img src=x onerror=alert(1)><script>alert(2)</script>\"'{{7*7}}"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require(chromium, "Chromium is not on PATH; on Debian, `apt-get install chromium`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--no-first-run", "--disable-sync"])


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Eleven arms, whose completions say where they come from."""
    folder = tmp_path_factory.mktemp("browser")
    edit = "UPDATE samples SET completion = concat_ws(' ', prompt_id, 'step', step, repeat('long', 50))"
    fewer_maps = "DELETE FROM adapter_norms WHERE arm <> 'reft-8'"
    write_report(sweeps().write(folder / "study.duckdb", edit, fewer_maps), folder / "report.html")
    return folder / "report.html"


@pytest.fixture
def visit(browser):
    """Open a file. When the test ends, the console must be clean and nothing else requested."""
    events, opened = [], []

    def open_page(path, **options):
        page = browser.new_page(offline=True, **options)
        for event in ("console", "pageerror"):
            page.on(event, lambda message: events.append(str(message)))
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        page.goto(path.as_uri())
        opened.append(page)
        return page

    yield open_page
    for page in opened:
        page.close()
    assert events == []


def shown(page):
    """The prompts and steps of the completions that can be seen."""
    return {text.rpartition(" ")[0] for text in page.locator(".completion:visible").all_inner_texts()}


def test_charts_draw_and_tell_the_arms_apart(visit, report):
    page = visit(report)
    sizes = page.locator("figure svg").evaluate_all(
        "all => all.map(svg => [svg.getBoundingClientRect().width, svg.querySelectorAll('.role-mark > *').length])"
    )
    assert len(sizes) == len(list(report.parent.glob("report/*.svg"))) > 10
    assert all(width > 250 and marks for width, marks in sizes)
    chart = page.get_by_role("img", name="Accuracy", exact=True)
    styles = "all => all.map(path => ['stroke', 'stroke-dasharray'].map(name => path.getAttribute(name)).join())"
    lines = chart.locator(".mark-line path").evaluate_all(styles)
    assert len(set(lines)) == len(lines) == 10  # one arm has no result
    assert set(chart.locator(".role-legend-symbol path").evaluate_all(styles)) == set(lines)
    assert chart.locator(".mark-rule.role-mark line").count() == 1  # the run that was stopped


def test_controls_choose_the_prompt_and_checkpoint_and_print_keeps_them(visit, report):
    page = visit(report)
    assert shown(page) == {"p000 step 0", "p000 step 10", "p000 step 20"}  # untrained, stopped and finished arms
    page.get_by_label("Prompt").select_option(index=2)
    page.locator("#checkpoint").select_option(label="Step 10")
    assert shown(page) == {"p002 step 10"}
    page.emulate_media(media="print")
    assert shown(page) == {"p002 step 10"}
    assert not page.locator(".controls").is_visible()


def test_without_scripts_the_first_prompt_shows(visit, report):
    page = visit(report, java_script_enabled=False)
    assert "p000 step 20" in shown(page)
    assert not page.locator(".controls").is_visible()


@pytest.mark.parametrize(("media", "width"), [("screen", 375), ("print", 688)])
def test_nothing_runs_off_a_phone_or_a_sheet_of_a4(visit, report, media, width):
    page = visit(report, viewport={"width": width, "height": 800})
    page.emulate_media(media=media)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_markup_stays_text(visit, tmp_path):
    swept = Arm(family=f"{MARKUP} family", values={MARKUP: MARKUP}, fates={1: ("stopped", MARKUP)})
    columns = ["samples.completion", "samples.response", "samples.gate", "rollouts.gate", "adapter_norms.layer"]
    columns += ["prompts.prompt", "prompts.reference", "study.source", "runs.engine"]
    edits = [("UPDATE {} SET {} = ?".format(*column.split(".")), [MARKUP]) for column in columns]
    edits += [
        (f"UPDATE {table} SET metric = ? WHERE metric = 'leaked'", [MARKUP])
        for table in ("metrics", "test_metrics", "test_prompt_metrics")
    ]
    database = Study({"plain": Arm(), MARKUP: swept}, "promptops").write(tmp_path / "study.duckdb", *edits)
    write_report(database, tmp_path / "report.html")

    page = visit(tmp_path / "report.html")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    for place in (".verdict", ".reason", ".prompt", ".completion", "option", "th", "td", "svg text"):
        assert any(MARKUP[:30] in text for text in page.locator(place).all_text_contents()), place
    drawing = visit(tmp_path / "report" / "validation-accuracy.svg")
    assert drawing.evaluate("document.querySelectorAll('img, script, parsererror').length") == 0

    tables = [path.read_text(encoding="utf-8") for path in tmp_path.glob("report/*.csv")]
    cells = {cell for table in tables for row in csv.reader(table.splitlines()) for cell in row}
    assert f"'{MARKUP}" in cells
    assert not any(cell.startswith("=") for cell in cells)
