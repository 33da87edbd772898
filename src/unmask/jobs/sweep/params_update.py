"""Write a sweep's winner into `params.yaml`, and leave the rest of the file as it is."""

import codecs
import shutil
from contextlib import suppress

from ruamel.yaml.error import YAMLError

from unmask.errors import InputError
from unmask.jobs.config.loader import parse_yaml, read_params, validate_params
from unmask.jobs.config.yaml_editing import update_yaml
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.sweep.search_space import SearchSpace, TrialParams


def apply_trial_params(point: TrialParams, space: SearchSpace, experiment: Experiment) -> None:
    path = experiment.workspace.params_path.resolve()
    if read_params(path) != experiment.params:
        raise InputError(f"{path.name} was edited during the sweep; run the command again")
    content = path.read_bytes()
    encoding = "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
    text = content.decode(encoding)
    space.write(point, params := parse_yaml(text))
    try:
        experiment.copy_with_params(validate_params(params))
    except InputError as error:
        raise InputError(f"with the winner, {path.name} would be wrong: {error}") from error
    with suppress(YAMLError):
        if parse_yaml(new_text := update_yaml(text, params)) == params:
            draft = path.with_name(f".{path.name}.draft")
            draft.write_bytes(new_text.encode(encoding))
            shutil.copymode(path, draft)
            draft.replace(path)
            return
    raise InputError(
        f"cannot edit {path.name} in place; set {space.format_trial_name(point)} by hand"
    )
