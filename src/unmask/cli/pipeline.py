"""The commands that create or operate on a workspace. They need the pipeline extra."""

import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from unmask.errors import INTERRUPTION_LINE, UnmaskError
from unmask.presets import list_preset_names

app = typer.Typer()
AdoptFlag = Annotated[
    bool, Option("--adopt", help="Keep the models trained by an earlier Unmask version.")
]
RetrainFlag = Annotated[bool, Option("--retrain", help="Allow those models to be retrained.")]


@app.command()
def init(
    directory: Annotated[Path, Argument(metavar="DIR", help="Created if it does not exist.")],
    preset: Annotated[
        str | None,
        # `\b` prevents wrapping, which would break a name at a hyphen.
        Option(help="\n".join(["\b", "One of:", *list_preset_names()])),
    ] = None,
) -> None:
    """Create a workspace, with the default experiment or a preset."""
    _require_pipeline_extra()
    from unmask.jobs.commands.init_workspace import init_workspace

    init_workspace(directory.expanduser(), preset)
    typer.echo(
        f"Created a workspace in {directory}. Review params.yaml there, then run: unmask run"
    )


@app.command()
def run() -> None:
    """Bring this workspace's pipeline up to date, as dvc repro does, and print the table."""
    _require_pipeline_extra()
    from unmask.jobs.commands.run_pipeline import run_pipeline
    from unmask.jobs.workspace import Workspace

    raise typer.Exit(run_pipeline(Workspace.from_cwd()))


@app.command()
def sweep(
    apply: Annotated[
        bool, Option("--apply", help="Write the best trial's values to params.yaml.")
    ] = False,
    name: Annotated[
        str | None,
        Option(help="Write to results/sweep/NAME. Defaults to the defense's name and a number."),
    ] = None,
) -> None:
    """Search the sweep section of params.yaml for the highest robust accuracy."""
    _require_pipeline_extra()
    from unmask.jobs.commands.run_sweep import run_sweep

    try:
        run_sweep(apply, name)
    except KeyboardInterrupt:
        print(INTERRUPTION_LINE, file=sys.stderr)
        raise


@app.command()
def plan(
    sweep: Annotated[bool, Option("--sweep", help="List the sweep's jobs instead.")] = False,
) -> None:
    """List the jobs that the pipeline would run, and estimate their time."""
    _require_pipeline_extra()
    from unmask.jobs.commands.estimate_runtime import print_plan

    print_plan(sweep)


@app.command()
def store(
    free: Annotated[
        bool, Option("--free", help="Delete unused results, after confirmation.")
    ] = False,
    yes: Annotated[bool, Option("--yes", help="Skip the confirmation.")] = False,
    shared: Annotated[
        bool, Option("--shared", help="Use the shared store of run.store instead.")
    ] = False,
    adopt: AdoptFlag = False,
    retrain: RetrainFlag = False,
) -> None:
    """List this workspace's job store, and the results that the current parameters use."""
    _require_pipeline_extra()
    from unmask.jobs.commands.manage_store import manage_store
    from unmask.jobs.commands.upgrade import apply_decision, parse_decision

    if decision := parse_decision(adopt, retrain):
        apply_decision(decision)

    def confirm_deletion(prompt: str) -> bool:
        return yes or typer.confirm(prompt)

    if free or shared or not decision:
        manage_store(shared, confirm_deletion if free else None)


@app.command()
def upgrade(adopt: AdoptFlag = False, retrain: RetrainFlag = False) -> None:
    """Migrate a workspace of an earlier release to the current layout, without data loss."""
    _require_pipeline_extra()
    from unmask.jobs.commands.upgrade import parse_decision, run_upgrade

    run_upgrade(parse_decision(adopt, retrain))


@app.command()
def track() -> None:
    """Log to MLflow the runs in the job store that it is missing."""
    _require_pipeline_extra()
    from unmask.jobs.commands.backfill_tracking import backfill_tracking

    backfill_tracking()


@app.command()
def ui(port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Serve the MLflow UI for this workspace's runs on the loopback interface."""
    _require_pipeline_extra()
    from unmask.jobs.commands.run_pipeline import serve_ui
    from unmask.jobs.workspace import Workspace

    serve_ui(Workspace.from_cwd(), port)


def _require_pipeline_extra() -> None:
    if not all(map(importlib.util.find_spec, ("ray", "mlflow", "dvc", "pydantic", "optuna"))):
        raise UnmaskError(
            "this command needs the pipeline extra: pip install '.[pipeline]' in a clone, or "
            "pip install 'unmask[pipeline] @ git+URL'"
        )
