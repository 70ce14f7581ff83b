"""The `grpoflow` command. Each subcommand imports its work when called, which keeps the others quick."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from grpoflow.errors import REFUSED, RUN_FAILED, UserError
from grpoflow.store.layout import Store
from grpoflow.store.studies import open_store, study_in
from grpoflow.study.load import load_study
from grpoflow.system.deadline import Interrupted
from grpoflow.system.process import describe, set_up_process
from grpoflow.system.secrets import take_secret

app = typer.Typer(
    help="Find out whether a change to GRPO training really helps, and what it cost to find out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Config = Annotated[Path, typer.Argument(help="The study's YAML file.")]
ConfigOrResults = Annotated[
    Path, typer.Argument(help="The study's YAML file, or a results folder, which stands for the study last run in it.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
ArmName = Annotated[str | None, typer.Option("--arm", help="The arm whose settings to use. Default: the first.")]


def _open(config: Path, arm: str | None = None) -> tuple[Store, str]:
    study = load_study(config)
    name = arm or next(iter(study.arms))
    study.arm(name)
    for variable in study.secrets:
        take_secret(variable)
    return open_store(study), name


def _open_results(config: Path) -> Store:
    return open_store(study_in(config)) if config.is_dir() else _open(config)[0]


@app.command()
def init(directory: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to make.")]) -> None:
    """Make a study folder that runs as it is."""
    from grpoflow.commands.init import init

    init(directory)


@app.command()
def check(config: Config, as_json: AsJson = False) -> None:
    """Validate a study, and list its runs, judge calls and estimated dollars. Spends nothing."""
    from grpoflow.commands.check import check

    check(_open(config)[0], as_json)


@app.command()
def doctor(
    config: Annotated[Path | None, typer.Argument(help="A study's YAML file, whose needs are then checked.")] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Prove training on this card, with a random model.")] = False,
) -> None:
    """Check this node's GPU, compiler, locks, sandbox, vLLM and way to the judge, and say what to fix."""
    from grpoflow.commands.doctor import doctor

    store = _open(config)[0] if config else None
    if gpu:
        from grpoflow.commands.proof import prove

        prove(store)
    else:
        doctor(store)


@app.command()
def smoke(
    config: Config,
    arm: ArmName = None,
    dry: Annotated[bool, typer.Option("--dry", help="Only build the trainer.")] = False,
    paid: Annotated[bool, typer.Option("--paid", help="Call the study's API judges, at its expense.")] = False,
) -> None:
    """Run two real steps and one evaluation in a scratch folder, and project the study's time."""
    from grpoflow.commands.smoke import smoke

    smoke(*_open(config, arm), dry=dry, paid=paid)


@app.command()
def debug(
    config: Config,
    arm: ArmName = None,
    paid: Annotated[bool, typer.Option("--paid", help="Call the study's API judges, at its expense.")] = False,
) -> None:
    """Take one step in this process and a scratch folder, and open pdb where your code raises."""
    from grpoflow.commands.smoke import debug

    debug(*_open(config, arm), paid=paid)


@app.command()
def preview(
    config: Config,
    arm: Annotated[str | None, typer.Option("--arm", help="The one arm to preview. Default: all.")] = None,
    prompts: Annotated[
        int | None, typer.Option("--prompts", min=2, help="Prompts to sample. Default: 4 to 16.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line for each arm.")] = False,
) -> None:
    """Show what each arm's reward would teach, without training. API judges are called, within the budget."""
    from grpoflow.commands.preview import show_preview

    store, name = _open(config, arm)
    show_preview(
        store,
        [name] if arm else [name for name, each in store.study.arms.items() if not each.is_external],
        prompts,
        as_json,
    )


@app.command()
def data(config: Config, arm: ArmName = None) -> None:
    """Print the prompts as read, one JSON line each, and the dropped ones on stderr."""
    from grpoflow.commands.data import show_data

    show_data(*_open(config, arm))


@app.command()
def score(
    config: Config,
    file: Annotated[Path, typer.Argument(help="Rows with the task's columns, completion and, optionally, truncated.")],
    arm: ArmName = None,
) -> None:
    """Print each row's reward and channels as a JSON line. Rows with the same prompt are one group."""
    from grpoflow.commands.score import score_file

    score_file(*_open(config, arm), file)


@app.command()
def calibrate(
    config: Config,
    file: Annotated[Path, typer.Argument(help="Rows with prompt, completion and rating.")],
    arm: ArmName = None,
    evaluation: Annotated[bool, typer.Option("--eval", help="Test eval.judge, not the training judge.")] = False,
) -> None:
    """Print how well the judge's scores follow the ratings, and how much they follow length."""
    from grpoflow.commands.calibrate import calibrate

    calibrate(*_open(config, arm), file, evaluation)


@app.command()
def cost(config: ConfigOrResults, as_json: AsJson = False) -> None:
    """Show what has been spent, what the cache saved and the projected total. Works while jobs run."""
    from grpoflow.commands.cost import show_cost

    show_cost(_open_results(config), as_json)


@app.command()
def status(config: ConfigOrResults, as_json: AsJson = False) -> None:
    """Show each run's state, step, reward, time left and spend. Works while jobs run."""
    from grpoflow.commands.status import show_status

    if show_status(_open_results(config), as_json) and as_json:
        raise typer.Exit(RUN_FAILED)


@app.command()
def report(config: ConfigOrResults, as_json: AsJson = False) -> None:
    """Write the report from what exists so far, marked as partial. Works while jobs run."""
    from grpoflow.commands.report import report

    if report(_open_results(config), as_json) and as_json:
        raise typer.Exit(RUN_FAILED)


@app.command()
def prune(
    config: ConfigOrResults,
    delete: Annotated[bool, typer.Option("--delete", "--yes", help="Delete what is listed.")] = False,
) -> None:
    """List what no arm uses, with sizes. Deletes only when told, and never the ledger or the paid verdicts."""
    from grpoflow.commands.prune import prune

    prune(_open_results(config), delete)


@app.command()
def evaluate(config: Config) -> None:
    """Evaluate the checkpoints saved so far, while training goes on. The workflow reuses the work."""
    from grpoflow.commands.evaluate import evaluate

    evaluate(_open(config)[0])


@app.command()
def export(
    result: Annotated[Path, typer.Argument(help="A result, such as results/e1/final.")],
    folder: Annotated[Path, typer.Argument(help="The folder to make.")],
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python files that come with the base model.")
    ] = False,
    base: Annotated[str | None, typer.Option("--base", help="Where the base model is, if it has moved.")] = None,
) -> None:
    """Write a result as one merged model, which plain transformers and vLLM load."""
    from grpoflow.commands.export import export

    export(result, folder, trust_remote_code, base)


def main() -> None:
    """Run a command, and end with one line if the user can put its failure right."""
    set_up_process()
    try:
        app()
    except (UserError, OSError, Interrupted) as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        if "--json" in sys.argv:
            print(json.dumps({"error": describe(error)}))
        sys.exit(REFUSED)
