"""Presets under DVC's overrides, and sweeps on a `params.yaml` with comments and anchors."""

import copy
import json

import pytest
from dvc.utils.hydra import apply_overrides
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML, tokens

from benchmarks.commands import create_workspace
from unmask.jobs.config.loader import parse_yaml, validate_params
from unmask.jobs.config.preset_rendering import render_preset
from unmask.jobs.config.yaml_editing import update_yaml
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.sweep.params_update import apply_trial_params
from unmask.jobs.sweep.search_space import SearchSpace
from unmask.jobs.workspace import Workspace
from unmask.presets import PRESETS_DIRECTORY, list_preset_names

IRREGULAR_YAML = """\
# above the marker
---
base: &base   # comment 1
     rate: &rate 1e-3
     steps:
     - 1    # comment 2
     # comment 3
     - 2
     blank:
     # comment 4
alias: *base
merged:
  <<: *base
  own: {a, b: , c: [*rate,   'x'], d: {}, }   # comment 5
inline: {<<: [*base], text: "é"}
note: |
  two
  lines
last:"""


def load_unaliased(text):
    return json.loads(json.dumps(parse_yaml(text)))


def iter_paths(data, prefix=()):
    for key, value in data.items():
        yield (*prefix, key), value
        if isinstance(value, dict):
            yield from iter_paths(value, (*prefix, key))


def set_value(data, path, value):
    for key in path[:-1]:
        data = data[key]
    data[path[-1]] = value


@pytest.mark.parametrize("name", [None, *list_preset_names()])
def test_render_preset_lets_dvc_override_each_value_alone(name, tmp_path):
    text = render_preset(name) if name else (create_workspace(tmp_path) / "params.yaml").read_text()
    for token in YAML().scan(text):
        assert not isinstance(token, tokens.AnchorToken | tokens.AliasToken)
        assert getattr(token, "value", None) != "<<"
    expected, overrides = load_unaliased(text), []
    validate_params(expected)
    for index, (path, value) in enumerate(list(iter_paths(expected))):
        if not isinstance(value, dict):
            set_value(expected, path, index)
            overrides.append(f"{'.'.join(path)}={index}")
    (tmp_path / "params.yaml").write_text(text)
    apply_overrides(tmp_path / "params.yaml", overrides)
    assert parse_yaml((tmp_path / "params.yaml").read_text()) == expected


def test_render_preset_keeps_values_and_comments():
    source, text = (PRESETS_DIRECTORY / "cifar10.yaml").read_text(), render_preset("cifar10")
    assert parse_yaml(text) == parse_yaml(source)
    for old_line, new_line in zip(source.splitlines(), text.splitlines(), strict=True):
        assert old_line == new_line or "&" in old_line or "*" in old_line


def test_render_preset_applies_an_extension_to_aliases():
    defenses = parse_yaml(render_preset("svhn"))["defend"]
    assert {defenses[name]["train"]["epochs"] for name in ("madry", "mart", "awp")} == {140}


SCALARS = st.sampled_from([1, 2, 1e-5, None, True, "a, b: c", "8/255", "two\nlines", "null"])
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.fixed_dictionaries({"key": SCALARS})


@settings(max_examples=150)
@given(st.data(), st.sampled_from(["\n", "\r\n"]))
def test_update_yaml_changes_exactly_the_given_values(data, newline):
    text = IRREGULAR_YAML.replace("\n", newline)
    expected = load_unaliased(text)
    for path, value in data.draw(st.lists(st.sampled_from(list(iter_paths(expected))), max_size=4)):
        path = (*path, "added") if isinstance(value, dict) else path
        set_value(expected, path, copy.deepcopy(data.draw(VALUES)))
    updated = update_yaml(text, expected)
    assert parse_yaml(updated) == expected
    assert all(f"# comment {number}" in updated for number in range(1, 6))
    assert updated.count("\n") == updated.count(newline)


def test_apply_point_edits_only_the_winning_values(tmp_path, monkeypatch):
    monkeypatch.chdir(create_workspace(tmp_path))
    path = tmp_path / "params.yaml"
    head, _, rest = path.read_text().partition("defend:  ")
    tail = rest[rest.index("evaluate:") :].replace("    eta:", "    train.lr: [0.5]\n    eta:")
    defenses = """\
defend:
      natural:   {train: &short {epochs: 2,   lr: 1e-2}}
      mask-at: &masked
          eta:
              - 2    # weak
              - 6
          train: *short   # shared
      twin:
         <<: *masked
         recipe: mask-at
"""
    text = f"# Licence\n\n---\n{head}{defenses}{tail}"
    path.write_text(text)
    experiment = Experiment(Workspace.from_cwd())
    space, point = SearchSpace(experiment), {"train.lr": 0.5, "eta": 2, "delta": 0}
    trial_spec = space.build_experiment(point)[1].training_spec
    assert (trial_spec["train"]["lr"], trial_spec["train"]["epochs"]) == (0.5, 2)

    apply_trial_params(point, space, experiment)

    assert path.read_text() == (
        text.replace("              - 6\n", "")
        .replace("*short   # shared", "{epochs: 2, lr: 0.5}   # shared\n          delta: 0")
        .replace("*masked", "{eta: [2, 6], train: {epochs: 2, lr: 0.01}}")
    )
    old_specs, new_specs = (
        {plan.name: plan.training_spec for plan in version.spec.defenses}
        for version in (experiment, Experiment(Workspace.from_cwd()))
    )
    changed_specs = [spec for name, spec in new_specs.items() if spec != old_specs.get(name)]
    assert changed_specs == [trial_spec]
