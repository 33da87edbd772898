"""The `unmask audit` command. Its options are validated before PyTorch is imported."""

import tempfile
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from unmask.cli import model_options as options
from unmask.cli.output_paths import check_output_paths, list_input_paths
from unmask.epsilon import parse_epsilon, parse_norm, parse_number
from unmask.errors import InputError
from unmask.evaluation.evidence.paths import get_png_directory
from unmask.evaluation.robustbench import build_model_info, validate_robustbench_threat

CURVE_SUFFIXES = (".csv", ".pdf", ".png")
ROBUSTBENCH_DATASETS = ("cifar10", "cifar100", "imagenet")


@options.report_unexpected_errors
def audit(
    model: options.ModelOption,
    data: options.DataOption,
    eps: Annotated[
        str, Option(help="The perturbation budget for pixels in [0, 1], such as 8/255.")
    ],
    weights: options.WeightsOption = None,
    weights_entry: options.WeightsEntryOption = None,
    norm: Annotated[str, Option(help="linf, l2 or l1.")] = "linf",
    targets: Annotated[
        str | None,
        Option(
            help="A targeted attack: a class index, random, or an .npy file with one per image."
        ),
    ] = None,
    mask: Annotated[
        Path | None,
        Option(help="An image that is white, or an .npy file that is 1, where pixels may change."),
    ] = None,
    quantize: Annotated[
        bool, Option("--quantize", help="Accept only 8-bit images as adversarial examples.")
    ] = False,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    size: options.SizeOption = None,
    crop: options.CropOption = None,
    channels: options.ChannelsOption = None,
    count: Annotated[int | None, Option(min=1, help="Use only this many images.")] = None,
    reject_class: options.RejectClassOption = None,
    surrogate: Annotated[
        str | None, Option(help="A surrogate model, specified like --model.")
    ] = None,
    surrogate_weights: Path | None = None,
    surrogate_weights_entry: str | None = None,
    surrogate_mean: str | None = None,
    surrogate_std: str | None = None,
    thorough: Annotated[
        bool, Option("--thorough", help="Finish with many restarts and AutoAttack.")
    ] = False,
    json: Annotated[Path | None, Option(help="Write the result to this JSON file.")] = None,
    report: Annotated[Path | None, Option(help="Write a report to this HTML file.")] = None,
    adversarial: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="Write adversarial examples to this .npz file, or as PNG files to DIRECTORY/.",
        ),
    ] = None,
    attacked_only: Annotated[
        bool, Option("--attacked-only", help="Leave the other images out of --adversarial.")
    ] = False,
    distances: Annotated[
        Path | None, Option(help="Write each image's minimum distance to this CSV file.")
    ] = None,
    curve: Annotated[
        list[Path] | None,
        Option(help="Write the robustness curve to this .csv, .pdf or .png file. Repeatable."),
    ] = None,
    robustbench: Annotated[
        Path | None, Option(help="Write a RobustBench model_info entry to this JSON file.")
    ] = None,
    fail_under: Annotated[
        str | None, Option(help="Exit with status 1 below this robust accuracy: 0.45 or 45%.")
    ] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    batch_size: options.BatchSizeOption = None,
    min_batch_size: Annotated[
        int | None, Option(min=1, help="The number of images below which a call gets no cheaper.")
    ] = None,
    device: options.DeviceOption = None,
    progress: options.ProgressOption = None,
) -> None:
    """Measure a model's robust accuracy, and test it for gradient masking."""
    epsilon = parse_epsilon(eps, norm)
    min_accuracy = _parse_min_accuracy(fail_under)
    image_size = options.parse_size(size)
    options.validate_channels(channels)
    json, report, distances, robustbench = (
        path and path.expanduser() for path in (json, report, distances, robustbench)
    )
    curve_paths = [path.expanduser() for path in curve or ()]
    for path in curve_paths:
        if path.suffix.lower() not in CURVE_SUFFIXES:
            raise InputError(f"--curve {path} must end in one of {', '.join(CURVE_SUFFIXES)}")
    if attacked_only and not adversarial:
        raise InputError("--attacked-only requires --adversarial")
    png_directory = get_png_directory(adversarial) if adversarial else None
    adversarial_path = png_directory or (Path(adversarial).expanduser() if adversarial else None)
    targets_path = Path(targets) if targets and targets.endswith(".npy") else None
    input_paths = list_input_paths(
        [model, surrogate], [weights, surrogate_weights, mask, targets_path], data
    )
    outputs = [("--json", json), ("--report", report), ("--adversarial", adversarial_path)]
    outputs += [("--distances", distances), ("--robustbench", robustbench)]
    outputs += [("--curve", path) for path in curve_paths]
    check_output_paths(outputs, input_paths, png_directory)

    import torch

    from unmask.cli import audit_output
    from unmask.cli.audit_run import add_min_distances, run_audit
    from unmask.data.masks import read_mask
    from unmask.evaluation.evidence.provenance import ProvenanceRecorder
    from unmask.evaluation.image_chunks import ImageChunks
    from unmask.evaluation.result import Result
    from unmask.evaluation.runner import AttackRunner
    from unmask.evaluation.streaming import open_test_stream
    from unmask.evaluation.threat_inputs import validate_8_bit_images
    from unmask.models.loading import load_model

    target_classes, mask_values = _parse_targets(targets), read_mask(mask) if mask else None
    torch.manual_seed(seed)
    loaded = load_model(
        model, weights, options.parse_numbers(mean), options.parse_numbers(std), weights_entry
    )
    surrogate_model = None
    if surrogate:
        surrogate_model = load_model(
            surrogate,
            surrogate_weights,
            options.parse_numbers(surrogate_mean),
            options.parse_numbers(surrogate_std),
            surrogate_weights_entry,
        ).model
    if loaded.normalization and mean is None:
        typer.echo("Normalizing with mean {} and std {}".format(*loaded.normalization), err=True)
    if reject_class is None and loaded.config:
        reject_class = loaded.config.reject_class
    runner = AttackRunner(
        model=loaded.model,
        eps=epsilon,
        norm=norm,
        targets=target_classes,
        mask=mask_values,
        quantize=quantize,
        surrogate=surrogate_model,
        reject_class=reject_class,
        seed=seed,
        batch_size=batch_size,
        min_batch_size=min_batch_size,
        device=device or loaded.select_device(),
    )
    stream, description, data_indices = open_test_stream(
        data, loaded, runner, count, image_size, crop, channels
    )
    typer.echo("\n".join(description), err=True)
    chunks = ImageChunks.from_stream(stream)
    if robustbench:
        _, model_reject_class = runner.probe(next(iter(chunks.read())))
        is_restricted = bool(targets or mask or quantize)
        validate_robustbench_threat(parse_norm(norm), is_restricted, model_reject_class is not None)
    if png_directory and not quantize:
        try:
            validate_8_bit_images(chunks.read())
        except InputError:
            raise InputError(
                f"--adversarial {adversarial}: PNG files require 8-bit clean images; write an .npz"
            ) from None

    search_count = min(len(stream), audit_output.REPORT_IMAGE_COUNT) if report else 0
    search_count = len(stream) if distances or curve_paths else search_count
    # Beside the output, since the default temporary directory may be in memory.
    directory = (
        adversarial_path.resolve().parent if adversarial_path else Path(tempfile.gettempdir())
    )
    recorder, needs_examples = ProvenanceRecorder(), adversarial or search_count
    metrics = run_audit(
        runner, chunks, recorder, thorough, progress, directory if needs_examples else None
    )
    name = f"{model} with {weights.name}" if weights else model
    name = f"{name} ({weights_entry})" if weights_entry else name
    provenance = recorder.get_provenance(name, data, data_indices)
    min_distances: list[float] = []
    if isinstance(metrics, Result):
        metrics = replace(metrics, provenance=provenance)
        if search_count:
            metrics, min_distances = add_min_distances(
                runner, stream, metrics, search_count, progress, directory
            )

    typer.echo(metrics)
    if json:
        json.write_text(dumps(metrics.to_dict() | provenance.to_dict()) + "\n")
    if robustbench:
        dataset = data if data in ROBUSTBENCH_DATASETS else ""
        entry = build_model_info(metrics, provenance.versions["unmask"], dataset=dataset)
        robustbench.write_text(dumps(entry, indent=2) + "\n")
    if isinstance(metrics, Result):
        if adversarial:
            audit_output.write_examples(adversarial, runner, stream, metrics, attacked_only)
        if distances:
            audit_output.write_distances(distances, metrics, min_distances, data_indices)
        if curve_paths:
            audit_output.write_curves(curve_paths, name, metrics, min_distances)
        if report:
            input_paths += loaded.files
            audit_output.write_report(report, runner, stream, metrics, min_distances, input_paths)
    if metrics.robust_accuracy < min_accuracy:
        typer.echo(f"Robust accuracy is below {min_accuracy:.1%}", err=True)
        raise typer.Exit(1)


def _parse_targets(text: str | None) -> Any:
    """Return the `targets` of an `AttackRunner`."""
    if text is None or text == "random":
        return text
    if text.isdecimal():
        return int(text)
    if not text.endswith(".npy"):
        raise InputError(f"--targets {text} must be a class index, random or an .npy file")
    import numpy as np

    try:
        return np.load(Path(text).expanduser(), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"--targets {text} is not an array of class indices: {error}") from None


def _parse_min_accuracy(text: str | None) -> float:
    """Parse `--fail-under`. A value above 1 is a percentage, with or without the sign."""
    if not text:
        return 0.0
    value = parse_number(text.strip().removesuffix("%"))
    accuracy = round(value / 100, 12) if value > 1 or "%" in text else value
    if not 0 <= accuracy <= 1:
        raise InputError(f"--fail-under {text} must be an accuracy, such as 0.45 or 45%")
    return accuracy
