"""Pass a model name to the loader of its library."""

from torch import nn

from unmask.errors import InputError
from unmask.models.preprocessing import Preprocessing
from unmask.models.state_dict import WeightsFile
from unmask.models.zoos.robustbench_models import load_robustbench_model
from unmask.models.zoos.timm_models import load_timm_model
from unmask.models.zoos.torchvision_models import is_torchvision_name, load_torchvision_model
from unmask.models.zoos.transformers_models import load_transformers_model

LOADERS = {
    "timm": load_timm_model,
    "torchvision": load_torchvision_model,
    "transformers": load_transformers_model,
    "robustbench": load_robustbench_model,
}


def load_zoo_model(
    name: str, weights: WeightsFile | None
) -> tuple[nn.Module, Preprocessing | None]:
    """Load `weights` into a library's network, or the pretrained weights if it is None."""
    library, _, model_name = name.partition("/")
    if not model_name:
        library = "torchvision" if is_torchvision_name(name) else "timm"
        model_name = name
    if library not in LOADERS:
        raise InputError(
            f"model '{name}' is not a file; specify file.py:name, module:name, timm/NAME, "
            "torchvision/NAME, transformers/ID, robustbench/DATA/NORM/NAME or the path of a "
            "trained model"
        )
    try:
        return LOADERS[library](model_name, weights)
    except InputError:
        raise
    except Exception as error:  # the libraries and their HTTP clients share no exception type
        raise InputError(f"cannot load {name}: {' '.join(str(error).split())}") from error
