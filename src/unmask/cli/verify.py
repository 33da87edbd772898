"""The `unmask verify` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from unmask.cli import model_options as options
from unmask.epsilon import format_epsilon, parse_epsilon
from unmask.errors import VerificationError


@options.report_unexpected_errors
def verify(
    evidence: Annotated[
        Path, Argument(help="An .npz file of adversarial examples, or a directory of PNG files.")
    ],
    model: options.ModelOption,
    data: options.DataOption,
    weights: options.WeightsOption = None,
    weights_entry: options.WeightsEntryOption = None,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    size: options.SizeOption = None,
    crop: options.CropOption = None,
    channels: options.ChannelsOption = None,
    reject_class: options.RejectClassOption = None,
    eps: Annotated[
        str | None, Option(help="Also print the bound that the file proves at this budget.")
    ] = None,
    batch_size: options.BatchSizeOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Check saved adversarial examples against a model and its data."""
    image_size = options.parse_size(size)
    options.validate_channels(channels)
    normalization = options.parse_numbers(mean), options.parse_numbers(std)

    import torch

    from unmask.evaluation.evidence.files import open_evidence
    from unmask.evaluation.evidence.verification import check_evidence, get_data_indices
    from unmask.evaluation.runner import AttackRunner
    from unmask.evaluation.streaming import open_test_stream, read_in_order
    from unmask.models.loading import load_model

    try:
        opened = open_evidence(evidence.expanduser())
        claimed = opened.header.metrics
        epsilon = None if eps is None else parse_epsilon(eps, claimed.norm)
        torch.manual_seed(claimed.seed)  # as in `unmask audit`
        loaded = load_model(model, weights, *normalization, weights_entry)
        if reject_class is None and loaded.config:
            reject_class = loaded.config.reject_class
        runner = AttackRunner(
            model=loaded.model,
            eps=0,
            reject_class=reject_class,
            batch_size=batch_size,
            device=device or loaded.select_device(),
        )
        stream, description, indices = open_test_stream(
            data,
            loaded,
            replace(runner, reject_class=claimed.reject_class) if reject_class is None else runner,
            size=image_size,
            crop=crop,
            channels=channels,
            select_indices=lambda image_count: get_data_indices(opened.header, image_count),
        )
        typer.echo("\n".join(description), err=True)
        verification = check_evidence(opened, runner, read_in_order(stream, indices))
    except VerificationError as error:
        typer.echo(f"verification failed: {error}", err=True)
        raise typer.Exit(1) from None
    typer.echo(verification)
    if epsilon is not None:
        accuracy = verification.get_robust_accuracy(epsilon)
        typer.echo(f"Robust accuracy at {format_epsilon(epsilon)}: at most {accuracy:.2%}")
