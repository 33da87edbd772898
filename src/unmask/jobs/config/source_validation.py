"""Validate the image sources and the imported models that the parameters name."""

from pathlib import Path

from unmask import registry
from unmask.data.class_filter import resolve_kept_labels
from unmask.data.image_dataset import ImageStream
from unmask.data.sources.file_list import split_by_list
from unmask.data.sources.resolver import open_source, resolve_source_path
from unmask.errors import InputError
from unmask.jobs.config.error_keys import prefix_errors
from unmask.jobs.config.schema import DataConfig, ImportedModelConfig, OutlierSetConfig, Params
from unmask.jobs.config.signatures import read_signature
from unmask.jobs.store.dvc_outputs import check_is_not_output
from unmask.jobs.workspace import Workspace


def validate_data_and_count_classes(params: Params) -> int | None:
    """Return the number of classes, or None if it is unknown until the images are loaded."""
    data = params.data
    sections: dict[str, DataConfig | OutlierSetConfig] = {"data": data}
    sections |= {f"outliers.{name}": config for name, config in params.outliers.items()}
    record = registry.DATA_SOURCES.get(data.source)
    class_count = record.class_count if record and not (data.keep or data.drop) else None
    if data.test_list and not Path(data.source).expanduser().is_dir():
        raise InputError(
            f"data.test_list: it needs a directory of images, and {data.source} is not one"
        )
    for key, section in sections.items():
        with prefix_errors(key):
            path = resolve_source_path(section.source)
            if path is None:
                read_signature(registry.get_reference("data source", section.source))
                continue
            check_is_not_output(Workspace.from_cwd(), path)
            if section is data and data.test_list:
                stream: ImageStream | None = split_by_list(path, data.test_list)[1]
            else:
                stream = open_source(section.source, "train")
            if stream:
                kept_labels = resolve_kept_labels(stream, section.keep, section.drop)
                if section is data:
                    class_count = len(kept_labels)
    return class_count


def validate_imported_models(params: Params) -> None:
    sections = {"surrogate": params.surrogate.imported, "evaluate": params.evaluate.imported}
    for section, configs in sections.items():
        for name, config in configs.items():
            with prefix_errors(f"{section}.imported.{name}"):
                _validate_imported_model(config, is_on_cluster=bool(params.run.ray_address))


def _validate_imported_model(config: ImportedModelConfig, is_on_cluster: bool) -> None:
    if registry.is_reference(config.model):
        read_signature(config.model)
    if config.weights and not Path(config.weights).expanduser().is_file():
        raise InputError(f"{config.weights} does not exist")
    if (config.mean is None) != (config.std is None):
        raise InputError("set both mean and std, or neither")
    if is_on_cluster and Path(config.model, "config.json").expanduser().is_file():
        raise InputError(
            "with run.ray_address, a model is sent to the nodes as one file, and "
            f"{config.model} is a transformers directory; name it by its id, or export it as .pt2"
        )
    for path in filter(None, (config.model, config.weights)):
        check_is_not_output(Workspace.from_cwd(), Path(path))
