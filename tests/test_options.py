"""Python calls and params.yaml validate options by the same rules."""

import pytest

from unmask import InputError, registry
from unmask.jobs.config.component_options import validate_options
from unmask.options import validate_call_options


def validate_in_python(kind, name, options):
    return validate_call_options(name, registry.load_component(kind, name), options)


def validate_in_params(kind, name, options):
    return validate_options(kind, name, options, name)


VALIDATORS = pytest.mark.parametrize("validate", [validate_in_python, validate_in_params])


@VALIDATORS
@pytest.mark.parametrize(
    ("kind", "name", "options", "message"),
    [
        ("recipe", "trades", {"beta": -1}, "trades.beta: -1 is below 0"),
        ("attack", "pgd", {"steps": 2.5}, "pgd.steps: 2.5 is not an integer"),
        ("attack", "pgd", {"steps": "many"}, "pgd.steps: 'many' is not a number"),
        ("attack", "pgd", {"step": 1}, "pgd: unknown option 'step'; did you mean 'steps'"),
        ("architecture", "mlp", {"width": 0}, "mlp.width: 0 is below 1"),
    ],
)
def test_invalid_option_is_refused(validate, kind, name, options, message):
    with pytest.raises(InputError, match=message):
        validate(kind, name, options)


@VALIDATORS
def test_option_is_converted_to_the_type_of_its_default(validate):
    options = validate("recipe", "trades", {"beta": "1/4", "steps": 3.0})
    assert options["beta"] == 0.25 and options["steps"] == 3 and type(options["steps"]) is int


def test_users_function_gets_python_objects_unconverted():
    def recipe(*, scale=1):
        return scale

    assert validate_call_options("mine.py:recipe", recipe, {"scale": 0.5}) == {"scale": 0.5}
