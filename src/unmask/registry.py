"""The registry of built-in components, and the import of `module:name` references.

A record names its code by a string, so listing and validating names does not import PyTorch, and a
job's cache key covers only the records that the job uses.
"""

import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from unmask.errors import InputError, format_suggestion


@dataclass(frozen=True)
class Component:
    reference: str  # `module:name`


@dataclass(frozen=True)
class DataSource(Component):
    class_count: int | None = None  # to validate parameters before a download


@dataclass(frozen=True)
class Architecture(Component):
    is_library: bool = False  # if so, `LIBRARY/NAME` selects one of its networks
    has_convolutions: bool = True


@dataclass(frozen=True)
class WrappedRecipe(Component):
    default_wrapper: str  # a built-in wrapper, applied unless `wrap` names another


@dataclass(frozen=True)
class SoftLabelRecipe(Component):
    """A recipe that sets `accepts_soft_labels`."""


@dataclass(frozen=True)
class Wrapper(Component):
    adds_reject_class: bool = False  # with a threshold from validation images
    needs_dustbin: bool = False  # its reject class replaces the network's
    is_randomized: bool = False


@dataclass(frozen=True)
class Attack(Component):
    needs_surrogate: bool = False
    eot_samples: int | None = None  # overrides the default for a randomized model
    synonyms: tuple[str, ...] = ()  # in other libraries; lowercase and without punctuation


@dataclass(frozen=True)
class Diagnostic(Component):
    # The default surrogates: those that guide attacks ("optional": if there are any), all of the
    # experiment's, one naive network, or none.
    surrogates: Literal["guiding", "optional", "all", "naive", "none"] = "guiding"
    needs_convolutions: bool = False

    @property
    def needs_surrogate(self) -> bool:
        return self.surrogates not in ("optional", "none")


DATA_SOURCES = {
    "mnist-5k": DataSource("unmask.data.sources.bundled:mnist_5k", class_count=10),
    "font-letters": DataSource("unmask.data.sources.bundled:font_letters"),
    "bezier-strokes": DataSource("unmask.data.sources.strokes:bezier_strokes"),
    "mnist": DataSource("unmask.data.sources.downloads:mnist", class_count=10),
    "fashion-mnist": DataSource("unmask.data.sources.downloads:fashion_mnist", class_count=10),
    "cifar10": DataSource("unmask.data.sources.downloads:cifar10", class_count=10),
    "cifar100": DataSource("unmask.data.sources.downloads:cifar100", class_count=100),
    "svhn": DataSource("unmask.data.sources.downloads:svhn", class_count=10),
    "omniglot": DataSource("unmask.data.sources.downloads:omniglot"),
}

ARCHITECTURES = {
    "small-cnn": Architecture("unmask.models.architectures.small_cnn:build"),
    "small-resnet": Architecture("unmask.models.architectures.small_resnet:build"),
    "dustbin-cnn": Architecture("unmask.models.architectures.dustbin_cnn:build"),
    "pooled-cnn": Architecture("unmask.models.architectures.pooled_cnn:build"),
    "patch-cnn": Architecture("unmask.models.architectures.patch_cnn:build"),
    "resnet18": Architecture("unmask.models.architectures.resnet18:build"),
    "wide-resnet": Architecture("unmask.models.architectures.wide_resnet:build"),
    "mlp": Architecture("unmask.models.architectures.mlp:build", has_convolutions=False),
    "nin": Architecture("unmask.models.architectures.nin:build"),
    "lenet": Architecture("unmask.models.architectures.lenet:build"),
    "resnet164": Architecture("unmask.models.architectures.resnet164:build"),
    "vgg16": Architecture("unmask.models.architectures.vgg16:build"),
    "resnet50": Architecture("unmask.models.architectures.library_networks:resnet50"),
    "timm": Architecture("unmask.models.architectures.library_networks:from_timm", is_library=True),
    "torchvision": Architecture(
        "unmask.models.architectures.library_networks:from_torchvision", is_library=True
    ),
}

RECIPES = {
    "natural": SoftLabelRecipe("unmask.defenses.recipes.natural:natural"),
    "madry": SoftLabelRecipe("unmask.defenses.recipes.madry:madry"),
    "trades": SoftLabelRecipe("unmask.defenses.recipes.trades:trades"),
    "mask-at": SoftLabelRecipe("unmask.defenses.recipes.mask_at:mask_at"),
    "fgsm-at": SoftLabelRecipe("unmask.defenses.recipes.fgsm_at:fgsm_at"),
    "noisy-fgsm": SoftLabelRecipe("unmask.defenses.recipes.noisy_fgsm:noisy_fgsm"),
    "gce-fgsm": SoftLabelRecipe("unmask.defenses.recipes.gce_fgsm:gce_fgsm"),
    "nuat": SoftLabelRecipe("unmask.defenses.recipes.nuat:nuat"),
    "feature-scattering": Component(
        "unmask.defenses.recipes.feature_scattering:feature_scattering"
    ),
    "avmixup": Component("unmask.defenses.recipes.avmixup:avmixup"),
    "mart": Component("unmask.defenses.recipes.mart:mart"),
    "awp": SoftLabelRecipe("unmask.defenses.recipes.awp:awp"),
    "mixup": Component("unmask.defenses.recipes.mixup:mixup"),
    "dustbin": Component("unmask.defenses.recipes.dustbin:dustbin"),
    "dustbin-outliers": Component("unmask.defenses.recipes.dustbin:from_outliers"),
    "dustbin-interpolations": Component("unmask.defenses.recipes.dustbin:from_interpolations"),
    "dustbin-adversaries": Component("unmask.defenses.recipes.dustbin:from_adversaries"),
    "robust-dustbin": WrappedRecipe(
        "unmask.defenses.recipes.robust_dustbin:robust_dustbin", default_wrapper="dustbin-threshold"
    ),
    "calibrated": Component("unmask.defenses.recipes.calibrated:calibrated"),
}

WRAPPERS = {
    "input-noise": Wrapper("unmask.defenses.wrappers.noise:input_noise", is_randomized=True),
    "logit-noise": Wrapper("unmask.defenses.wrappers.noise:logit_noise", is_randomized=True),
    "mixup-inference": Wrapper(
        "unmask.defenses.wrappers.mixup_inference:mixup_inference", is_randomized=True
    ),
    "max-softmax": Wrapper(
        "unmask.defenses.wrappers.threshold:max_softmax", adds_reject_class=True
    ),
    "openmax": Wrapper("unmask.defenses.wrappers.openmax:openmax", adds_reject_class=True),
    "dustbin-threshold": Wrapper(
        "unmask.defenses.wrappers.dustbin_threshold:dustbin_threshold",
        adds_reject_class=True,
        needs_dustbin=True,
    ),
}

ATTACKS = {
    "fgs": Attack("unmask.attacks.pgd:fgs", synonyms=("fgsm", "fgm", "fastgradientsignmethod")),
    "t-fgs": Attack("unmask.attacks.pgd:t_fgs", synonyms=("tfgsm", "targetedfgsm")),
    "i-fgs": Attack("unmask.attacks.pgd:i_fgs", synonyms=("bim", "ifgsm", "basiciterativemethod")),
    "pgd": Attack("unmask.attacks.pgd:pgd", synonyms=("projectedgradientdescent",)),
    "cw": Attack("unmask.attacks.pgd:cw", synonyms=("cwpgd", "pgdcw")),
    "transfer": Attack("unmask.attacks.pgd:transfer", needs_surrogate=True),
    "g-pga": Attack("unmask.attacks.g_pga:g_pga", needs_surrogate=True),
    "deepfool": Attack("unmask.attacks.deepfool:deepfool"),
    "cw-l2": Attack(
        "unmask.attacks.carlini_wagner:cw_l2",
        synonyms=("carliniwagner", "carliniwagnerl2", "l2carliniwagner"),
    ),
    "cr": Attack("unmask.attacks.constraint_relaxation:cr"),
    "apgd-ce": Attack("unmask.attacks.apgd:apgd_ce", synonyms=("apgd", "autopgd")),
    "apgd-dlr": Attack("unmask.attacks.apgd:apgd_dlr"),
    "apgd-t": Attack("unmask.attacks.apgd:apgd_t", synonyms=("apgdtargeted",)),
    "fab": Attack("unmask.attacks.fab:fab"),
    "fab-t": Attack("unmask.attacks.fab:fab_t", synonyms=("fabtargeted",)),
    "square": Attack("unmask.attacks.square:square"),
    "autoattack": Attack("unmask.attacks.autoattack:autoattack", synonyms=("aa",)),
    "guided-apgd-ce": Attack("unmask.attacks.guided:guided_apgd_ce", needs_surrogate=True),
    "guided-apgd-dlr": Attack("unmask.attacks.guided:guided_apgd_dlr", needs_surrogate=True),
    "guided-fab": Attack("unmask.attacks.guided:guided_fab", needs_surrogate=True),
    "guided-square": Attack("unmask.attacks.guided:guided_square", needs_surrogate=True),
    "aa-standard": Attack("unmask.attacks.autoattack_versions:standard"),
    "aa-plus": Attack("unmask.attacks.autoattack_versions:plus"),
    "aa-rand": Attack("unmask.attacks.autoattack_versions:rand", eot_samples=20),
    "aa-march-2020": Attack("unmask.attacks.autoattack_versions:march_2020"),
    "aa-cheap": Attack("unmask.attacks.autoattack_versions:cheap"),
    "aa-guided": Attack("unmask.attacks.guided:all_guided", needs_surrogate=True),
}

DIAGNOSTICS = {
    "gradients": Diagnostic("unmask.diagnostics.attack_traces:gradients"),
    "attention": Diagnostic("unmask.diagnostics.attack_traces:attention", needs_convolutions=True),
    "loss-ablation": Diagnostic("unmask.diagnostics.guidance_ablation:loss_ablation"),
    "distance-ablation": Diagnostic("unmask.diagnostics.guidance_ablation:distance_ablation"),
    "surrogate-choice": Diagnostic(
        "unmask.diagnostics.guidance_ablation:surrogate_choice", surrogates="all"
    ),
    "noise": Diagnostic("unmask.diagnostics.attack_comparison:noise"),
    "sanity": Diagnostic("unmask.diagnostics.attack_comparison:sanity"),
    "binarization": Diagnostic(
        "unmask.diagnostics.binarization:run_binarization_test", surrogates="optional"
    ),
    "timing": Diagnostic("unmask.diagnostics.attack_comparison:timing"),
    "outliers": Diagnostic("unmask.diagnostics.outlier_detection:outliers", surrogates="none"),
    "black-box": Diagnostic("unmask.diagnostics.rejection:outcomes", surrogates="naive"),
    "white-box": Diagnostic("unmask.diagnostics.rejection:outcomes", surrogates="none"),
    "church-windows": Diagnostic(
        "unmask.diagnostics.decision_regions:church_windows", surrogates="naive"
    ),
    "feature-space": Diagnostic(
        "unmask.diagnostics.decision_regions:feature_space", surrogates="naive"
    ),
}

BUILT_IN: dict[str, Mapping[str, Component]] = {
    "data source": DATA_SOURCES,
    "architecture": ARCHITECTURES,
    "recipe": RECIPES,
    "wrapper": WRAPPERS,
    "attack": ATTACKS,
    "diagnostic": DIAGNOSTICS,
}

_local_paths = ContextVar[Mapping[Path, Path]]("local_paths")  # see `redirect_paths`


def validate_timed_attacks(attacks: Iterable[str]) -> None:
    """Validate the `attacks` option of the timing diagnostic."""
    valid_names = ["audit", *ATTACKS]
    if not (isinstance(attacks, list | tuple) and attacks):
        raise InputError("attacks must be a list of names")
    for name in attacks:
        if name not in valid_names:
            raise InputError(
                f"unknown attack '{name}'; {format_suggestion(str(name), valid_names)}"
            )


def get_attack_name(name: str) -> str:
    """Return the built-in name for any common spelling of it, and any other name unchanged."""

    def normalize_name(text: str) -> str:
        return re.sub(r"[-_ &]", "", text.lower()).removesuffix("attack")

    for built_in, attack in ATTACKS.items():
        if normalize_name(name) in (normalize_name(built_in), *attack.synonyms):
            return built_in
    return name


def get_reference(kind: str, name: str) -> str:
    """Return the `module:name` or `file.py:name` reference of the component `name`."""
    if name in BUILT_IN[kind]:
        return BUILT_IN[kind][name].reference
    if is_reference(name):
        return name
    suggestion = format_suggestion(name, BUILT_IN[kind])
    raise InputError(
        f"unknown {kind} '{name}' (specify a custom one as file.py:name); {suggestion}"
    )


def get_attack(name: str, input_names: Iterable[str] = ()) -> Attack:
    """Return the record of attack `name`. A custom one's follows from its positional parameters."""
    if name in ATTACKS:
        return ATTACKS[name]
    return Attack(get_reference("attack", name), needs_surrogate="surrogate" in input_names)


def get_architecture(name: str) -> Architecture:
    return ARCHITECTURES.get(name) or Architecture(get_reference("architecture", name))


def get_wrapper(name: str) -> Wrapper:
    return WRAPPERS.get(name) or Wrapper(get_reference("wrapper", name))


def get_default_wrapper(recipe: str) -> str | None:
    record = RECIPES.get(recipe)
    return record.default_wrapper if isinstance(record, WrappedRecipe) else None


def split_architecture(name: str) -> tuple[str, dict[str, str]]:
    """Split `timm/NAME` into the architecture `timm` and the options `{"name": NAME}`."""
    library, _, model_name = name.partition("/")
    is_library = library in ARCHITECTURES and ARCHITECTURES[library].is_library
    if is_library and model_name and not is_reference(name):
        return library, {"name": model_name}
    return name, {}


def is_reference(name: str) -> bool:
    source, _, attribute = name.rpartition(":")
    return bool(source) and all(part.isidentifier() for part in attribute.split("."))


def load_component(kind: str, name: str) -> Any:
    return load_reference(get_reference(kind, name))


@contextmanager
def redirect_paths(local_paths: Mapping[Path, Path]) -> Iterator[None]:
    """In this context, map user-specified paths to their copies on a cluster's node.

    The names themselves must stay unchanged, because checkpoints store them.
    """
    token = _local_paths.set(local_paths)
    try:
        yield
    finally:
        _local_paths.reset(token)


def get_local_path(name: str | Path) -> Path:
    """Return the path of a user-specified file on this machine."""
    return _local_paths.get({}).get(Path(name)) or Path(name).expanduser()


def load_reference(reference: str) -> Any:
    """Import the object that `module:name` or `file.py:name` refers to."""
    source, _, attribute = reference.rpartition(":")
    try:
        target = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"cannot import {source}: {error}") from error
    for part in attribute.split("."):
        if not hasattr(target, part):
            public_names = (name for name in dir(target) if not name.startswith("_"))
            raise InputError(
                f"{source} has no '{attribute}'; {format_suggestion(part, public_names)}"
            )
        target = getattr(target, part)
    return target


def _import_module(name: str) -> ModuleType:
    _append_to_sys_path(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = get_local_path(path).resolve()
    # The name depends on the path, so that two files called model.py do not shadow each other.
    name = f"_unmask_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} does not exist")
    _append_to_sys_path(path.parent)
    _append_to_sys_path(Path.cwd())
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _append_to_sys_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
