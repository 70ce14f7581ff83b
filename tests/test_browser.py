"""The report in Chromium, opened from disk."""

import csv
import json
import re
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from grpoflow.pipeline.survey import Survey
from grpoflow.pipeline.takeover import take_over
from grpoflow.report.page import write_report
from harness import ROOT, require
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
    edit = "UPDATE samples SET completion = concat_ws(' ', arm, seed, prompt_id, 'step', step, repeat('long', 50))"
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
        page.on("request", lambda request: request.url.startswith(path.as_uri()) or events.append(request.url))
        page.goto(path.as_uri())
        opened.append(page)
        return page

    yield open_page
    for page in opened:
        page.close()
    assert events == []


def unfolded(page):
    page.locator("details").evaluate_all("all => all.forEach(section => section.open = true)")
    return page


def shown(page):
    """The arm, seed, prompt and step of the completions that can be seen, pane by pane."""
    return list(
        dict.fromkeys(text.rpartition(" ")[0] for text in page.locator(".completion:visible").all_inner_texts())
    )


def test_charts_draw_and_tell_the_arms_apart(visit, report):
    page = unfolded(visit(report))
    sizes = page.locator("figure svg").evaluate_all(
        "all => all.map(svg => [svg.getBoundingClientRect().width, svg.querySelectorAll('.role-mark > *').length])"
    )
    assert len(sizes) == len(list(report.parent.glob("report/*.svg"))) > 10
    assert all(width > 250 and marks for width, marks in sizes)
    chart = page.get_by_role("img", name="Accuracy, on validation", exact=True)
    styles = "all => all.map(path => ['stroke', 'stroke-dasharray'].map(name => path.getAttribute(name)).join())"
    lines = chart.locator(".mark-line path").evaluate_all(styles)
    assert len({line.split(",")[0] for line in lines}) == len(lines) == 10  # one arm has no result
    assert chart.locator(".role-axis-title").all_text_contents() == ["step", "Accuracy"]
    with page.expect_download() as saving:
        chart.locator("..").get_by_role("link", name="Save").click()
    assert saving.value.suggested_filename == "validation-accuracy.svg"
    assert "Band: their range" in "".join(ElementTree.parse(saving.value.path()).getroot().itertext())
    assert set(chart.locator(".role-legend-symbol path").evaluate_all(styles)) == set(lines)
    assert chart.locator(".mark-rule.role-mark line").count() == 1  # the run that was stopped


def test_the_pickers_choose_what_is_shown_also_after_back_and_in_print(visit, report):
    page = visit(report)
    page.get_by_role("link", name="Completions").click()
    assert shown(page) == ["base 1 p000 step 0", "reft-9 1 p000 step 20", "lora-lr0.0001-rank16 1 p000 step 20"]
    page.get_by_label("Prompt").select_option(index=2)
    for pane, step in zip(page.locator(".pane").all(), ("Step 0", "Result", "Step 20"), strict=True):
        pane.get_by_label("Arm").select_option(label="lora-lr0.001-rank16")
        pane.get_by_label("Checkpoint").select_option(label=step)
    page.locator(".pane").last.get_by_label("Seed").select_option("3")
    chosen = [f"lora-lr0.001-rank16 {seed} p002 step {step}" for seed, step in ((1, 0), (1, 10), (3, 20))]
    assert shown(page) == chosen  # the first seed was stopped
    page.emulate_media(media="print")
    assert shown(page) == chosen
    assert not page.locator(".controls:visible").count()

    page.emulate_media(media="screen")
    page.goto("about:blank")
    page.go_back()
    assert shown(page) == chosen
    page.get_by_role("link", name="Cost").click()
    page.reload()
    assert shown(unfolded(page)) == chosen
    shared = visit(report)
    shared.goto(page.url.replace("#spend", "#completions"))
    assert shown(shared) == chosen


def test_without_scripts_the_first_prompt_shows(visit, report):
    page = visit(report, java_script_enabled=False)
    page.locator("#completions summary").click()
    assert "base 1 p000 step 0" in shown(page)
    assert not page.locator(".controls:visible").count()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Ten arms of five seeds, with faults that a mean would hide."""
    folder = tmp_path_factory.mktemp("large")
    arms = {f"e{index}": Arm({"deviation": 0.03 * index}) for index in range(10)}
    arms["e8"].gains["gate_pass"] = -0.61
    on_test = "UPDATE test_prompt_metrics SET value = {0} WHERE {1}".format
    edits = [
        "UPDATE steps SET tied_groups = 1 WHERE arm = 'e9' AND seed = 2 AND step >= 4",
        on_test("value + 0.3", "arm = 'e3' AND seed = 4 AND step > 0 AND metric = 'deviation'"),
        on_test("NULL", "arm = 'e5' AND seed = 1 AND step > 0 AND metric = 'deviation'"),
        "UPDATE test_metrics SET value = if(seed = 1, value, NULL), prompts = (seed = 1)::INT, "
        "left_out = 40 - (seed = 1)::INT WHERE step = 0 AND metric = 'vendi'",
        "UPDATE samples SET completion = 'a' || repeat(chr(10), 1400) || 'z' WHERE arm = 'e0'",
        "DELETE FROM adapter_norms",
    ]
    study = Study(arms, seeds=(1, 2, 3, 4, 5), steps=10, checkpoints=1, prompts=40)
    write_report(study.write(folder / "study.duckdb", *edits), folder / "report.html")
    return folder / "report.html"


def test_the_first_screen_holds_the_ranking_and_the_warnings(visit, large):
    page = visit(large, viewport={"width": 1280, "height": 800})
    assert page.locator("#ranking tbody th").all_inner_texts()[:2] == ["e9", "e8"]
    said = page.locator("h1 + p").inner_text()
    assert all(part in said for part in ("a-model on the story task", "mean cosine distance", "more is better"))
    assert all(
        page.locator(part).evaluate("e => e.getBoundingClientRect().bottom") <= 800
        for part in ("#ranking", "#warnings")
    )
    assert re.search(
        r"(?s)\(0\.\d+ to 0\.\d+\).*against e0: wins.*gains.deviation\s0.27.*2:\s0\.\d+†.* min.*\$0\.",
        page.locator("#ranking tbody tr").first.inner_text(),
    )
    page.get_by_role("link", name="Completions").click()
    assert page.evaluate("document.documentElement.scrollHeight") < 6000
    phone = visit(large, viewport={"width": 375, "height": 667})
    box = phone.locator("#ranking td", has_text="against e0: wins").first.bounding_box()
    assert (box["x"] + box["width"] <= 375, box["y"] + box["height"] <= 667) == (True, True)


def test_what_changes_a_conclusion_stands_beside_it(visit, large):
    page = visit(large)
    verdicts = {text.split()[0]: text for text in page.locator(".verdict").all_inner_texts()}
    assert (
        "e9 seed 2 collapsed: every group was tied from step 4 on. Without seed 2, the verdict holds" in verdicts["e9"]
    )
    assert re.search(r"By seed: (\+0\.\d+, ){4}\+0", verdicts["e9"])
    [outlier] = [text for text in page.locator(".verdict").all_inner_texts() if "e3 seed 4 is an outlier" in text]
    assert 'Without seed 4, the verdict does not hold: it would be "wins"' in outlier
    assert re.search(r"The gate pass of e8 fell from 0\.(69|70|71) to 0\.(08|09|10)", verdicts["e8"])
    [collapsed] = [text for text in page.locator(".verdict").all_inner_texts() if "e5 seed" in text]
    assert "it has no deviation on any test prompt. Where a collapsed seed has no value, it counts" in collapsed
    results = page.locator("#results").text_content()
    assert "(on 1 of 200 at step 0)" in results
    assert re.search(r"on 4\d\d of 600 samples", results)


def test_the_dark_theme_reaches_the_charts_and_print_stays_legible(visit, report):
    page = visit(report, color_scheme="dark", viewport={"width": 688, "height": 800})
    colours = "e => [getComputedStyle(document.body).backgroundColor, getComputedStyle(e).fill]"
    assert page.locator("svg .role-axis-label text").first.evaluate(colours) == [
        "rgb(20, 24, 29)",
        "rgb(227, 232, 238)",
    ]
    page.emulate_media(media="print")
    points = (
        "all => all.map(t => parseFloat(t.getAttribute('font-size')) * t.getScreenCTM().d * 0.75).filter(size => size)"
    )
    assert min(page.locator("svg text:not([transform*=rotate])").evaluate_all(points)) > 6


def test_a_trained_study_is_reported_partly_and_whole_with_none_of_its_paths(visit, project, cli):
    (project.folder / "r.py").write_text("def broken(**_):\n    return open(__file__ + '.txt')")
    arms = {"e1": {"reward": {"deviation": 0.5}}, "bad": {"task": {"reward": f"{project.folder}/r.py:broken"}}}
    project.edit(arms=arms, train={"steps": 2}, resources={"runs_per_job": 4})
    take_over(project.store, Survey(project.store))
    project.share("train", "sample", "score")
    assert "is partial. 2 of the 3 runs" in cli("report", project.config)[1]
    page = visit(project.store.report, viewport={"width": 375, "height": 800})
    assert page.locator(".warning").first.inner_text().startswith("This report is partial.")
    assert "r.py:broken raised FileNotFoundError" in page.locator(".reason").first.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert len(page.locator(".completion:visible").all()) == 6
    for file in (project.store.report, *project.store.exports.iterdir()):
        text = file.read_text(encoding="utf-8")
        assert not any(part in text for part in (project.folder.parent.name, "pytest-of", "a study", str(ROOT))), file

    del project.settings["arms"]["bad"]
    project.edit().update()
    assert cli("report", project.results)[1].startswith("The report is")
    assert "partial" not in visit(project.store.report).locator("main").inner_text()


_HUNT = """
class Hunt:
    def reset(self, seed):
        self.turn = 0
        return "the cat"

    def step(self, action):
        self.turn += 1
        done = self.turn == 9
        return f"no {__file__}" if done else "no", {"found": float(done), "progress": 1 / 9}, done
"""


def test_an_episode_can_be_traced_and_the_methods_hold_what_was_run(visit, game):
    (game.folder / "hunt.py").write_text(_HUNT)
    task = {"env": "hunt.py:Hunt", "weights": {"found": 5, "progress": 0.5}, "max_turns": 9, "max_turn_tokens": 1}
    task |= {"system": "Be brief.", "template": "{prompt} Choose", "max_episode_tokens": 400}
    trained = {"train": {"steps": 2, "warmup_steps": 1, "top_p": 0.9}, "trl": {"adam_beta1": 0.8}}
    game.settings["arms"] = {"base": {"train": {"steps": 0}}, "grpo": trained | {"adapter": {"alpha": 7}}}
    game.edit(task=task, eval={"select": "best", "temperature": 0.3}).update()
    game.report()
    page = visit(game.store.report)
    sample = page.locator(".pane .sample").first
    assert "Turn 5" not in sample.inner_text()
    sample.get_by_text("more messages").click()
    parts = ["Total reward 5.50 = 5.00 for found + 0.500 for progress", "Be brief.", "the cat Choose", "Turn 5"]
    parts += ["reward 5.06 = 5 \u00d7 found 1.00 + 0.5 \u00d7 progress 0.111", "not shown to the policy", "no hunt.py"]
    assert not [part for part in parts if part not in sample.inner_text()]
    assert not any(private in page.content() for private in (game.folder.parent.name, "has_prompt"))

    methods = (game.store.exports / "methods.txt").read_text(encoding="utf-8")
    parts = ["base was not trained", 'select = "best"', "warmup_steps = 1", "train.top_p = 0.9", "alpha = 7"]
    assert not [part for part in (*parts, "eval.temperature = 0.3", "adam_beta1 = 0.8") if part not in methods]
    assert "base was trained" not in methods


def test_an_episode_shows_the_chat_of_its_own_row(visit, game):
    (game.folder / "hunt.py").write_text(_HUNT)
    earlier = [("system", "Be a king."), ("user", "the moon?"), ("assistant", "the sea")]
    chats = ([*earlier, ("user", "cat " * n)] for n in range(1, 13))
    rows = [{"prompt": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    (game.folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"env": "hunt.py:Hunt", "data": "chats.jsonl", "system": "Be brief.", "max_turns": 1}
    game.edit(task=task, train={"steps": 0}).update()
    game.report()
    shown = visit(game.store.report).locator(".pane .sample").first.inner_text()
    assert [text in shown for text in ("Be a king.", "the moon?", "the sea", "Be brief.")] == [True, True, True, False]


@pytest.mark.parametrize(("media", "width"), [("screen", 375), ("print", 688)])
def test_nothing_runs_off_a_phone_or_a_sheet_of_a4(visit, report, media, width):
    page = unfolded(visit(report, viewport={"width": width, "height": 800}))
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
