"""The built-in architectures implement the documented `Architecture` interface."""

import inspect

import pytest

from unmask import registry
from unmask.models.architectures.protocol import Architecture


def get_positional_names(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]


@pytest.mark.parametrize("name", registry.BUILT_IN["architecture"])
def test_built_in_architecture_has_positional_parameters_of_protocol(name):
    builder = registry.load_component("architecture", name)
    assert ["self", *get_positional_names(builder)] == get_positional_names(Architecture.__call__)
