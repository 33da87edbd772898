"""Validate the parameters for extra training images, initial weights and CutMix."""

from unmask import registry
from unmask.data.sources.resolver import resolve_source_path
from unmask.errors import InputError
from unmask.jobs.config.error_keys import prefix_errors
from unmask.jobs.config.model_spec import ModelSpec
from unmask.jobs.config.schema import ExtraImagesConfig, Params
from unmask.jobs.config.signatures import read_signature
from unmask.jobs.store.dvc_outputs import check_is_not_output
from unmask.jobs.workspace import Workspace


def validate_extra_source(config: ExtraImagesConfig) -> None:
    with prefix_errors("extra.source"):
        if path := resolve_source_path(config.source):
            check_is_not_output(Workspace.from_cwd(), path)
        else:
            read_signature(registry.get_reference("data source", config.source))


def validate_training_inputs(
    params: Params, models: list[ModelSpec], surrogates: list[ModelSpec]
) -> None:
    for model in models:
        with prefix_errors(model.params_key):
            _validate_model(params, model, is_surrogate=model in surrogates)


def _validate_model(params: Params, model: ModelSpec, is_surrogate: bool) -> None:
    if path := model.initial_weights:
        if not path.is_file():
            raise InputError(f"model.weights: {path} is not a file")
        check_is_not_output(Workspace.from_cwd(), path)
    if model.uses_extra_images:
        if params.extra is None:
            raise InputError("train.extra_fraction needs images; set extra.source")
        if is_surrogate and params.extra.pseudo_label:
            raise InputError(
                "a surrogate cannot train on pseudo-labels; set its train.extra_fraction to 0"
            )
    recipe = model.training_spec["recipe"]
    record = registry.RECIPES.get(recipe)
    needs_hard_labels = record and not isinstance(record, registry.SoftLabelRecipe)
    if needs_hard_labels and model.training_spec["train"]["augment"] == "cutmix":
        raise InputError(f"{recipe} needs hard labels; set its train.augment to crop-flip")
