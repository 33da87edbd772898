"""The `unmask` command. Subcommands import their dependencies lazily, for a fast start."""

import sys

import typer

from unmask.cli import audit, pipeline, verify
from unmask.cli.model_options import join_list_arguments
from unmask.errors import UnmaskError, format_error_line
from unmask.runtime import reduce_gc_frequency

app = typer.Typer(
    help="Train adversarial defenses for image classifiers and audit their robustness.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(audit.audit)
app.command()(verify.verify)
app.add_typer(pipeline.app)


def main() -> None:
    reduce_gc_frequency()
    try:
        app(join_list_arguments(sys.argv[1:]))
    except (UnmaskError, OSError) as error:
        typer.echo(format_error_line(error), err=True)
        sys.exit(2)
