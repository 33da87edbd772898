"""timm's networks. A pretrained tag, as in `resnet50.a1_in1k`, names the weights version."""

from typing import Any

from torch import nn

from unmask.errors import InputError, format_suggestion
from unmask.models.preprocessing import Preprocessing
from unmask.models.state_dict import WeightsFile
from unmask.models.zoos.versions import (
    WeightsVersion,
    build_with_weights,
    identify_version,
    select_preprocessing,
)

DEFAULT_CLASS_COUNT = 1000


def check_timm_name(name: str) -> None:
    import timm

    if ":" in name or not timm.is_model(name):
        hint = format_suggestion(name, timm.list_models())
        raise InputError(f"no model is called '{name}' (your own is written file.py:name); {hint}")


def load_timm_model(
    name: str, weights: WeightsFile | None
) -> tuple[nn.Module, Preprocessing | None]:
    import timm

    check_timm_name(name)
    name = timm.models.get_deprecated_models().get(name) or name
    architecture, _, tag = name.partition(".")
    configs = timm.models.get_arch_pretrained_cfgs(architecture)
    if tag and name not in configs:
        raise InputError(f"timm has no weights '{name}'; {format_suggestion(name, configs)}")
    config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    default_version = create_timm_version(name, config)
    if weights is None:
        if not default_version.class_count:
            raise InputError(f"timm's weights for '{name}' have no classification head")
        return timm.create_model(name, pretrained=True), default_version.preprocessing
    versions = [create_timm_version(*item) for item in configs.items()] or [default_version]
    version = identify_version(versions, default_version if tag else None, weights.path)
    name = version.name.removeprefix("timm/") if version else name
    model, class_count = build_with_weights(
        lambda count: timm.create_model(name, num_classes=count),
        (version and version.class_count) or DEFAULT_CLASS_COUNT,
        weights,
    )
    return model, select_preprocessing(versions, version, class_count, weights)


def create_timm_version(name: str, config: Any) -> WeightsVersion:
    """Describe a `timm.models.PretrainedCfg`, at its training resolution as in timm's docs."""
    from timm.data.config import resolve_data_config
    from timm.data.transforms_factory import create_transform

    data_config = resolve_data_config(pretrained_cfg=config.to_dict())
    preprocessing = Preprocessing.from_compose(
        create_transform(**data_config, normalize=False), data_config["mean"], data_config["std"]
    )
    url = config.url if isinstance(config.url, str) else ""
    return WeightsVersion(f"timm/{name}", url, config.num_classes, preprocessing)
