"""Read a function's signature from its source, without importing its module."""

import ast
from typing import Any

from unmask.errors import InputError, format_suggestion
from unmask.jobs.hashing.source_files import find_source_file, parse_source_file
from unmask.options import REQUIRED, Signature


def read_signature(reference: str) -> Signature | None:
    """Return the signature of the function that `reference` names.

    Returns:
        None if the name is not a top-level function of that file, such as a class or an import.

    Raises:
        InputError: If the file does not bind the name at all.
    """
    module, _, name = reference.rpartition(":")
    tree = parse_source_file(find_source_file(module))
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    for function in functions:
        if function.name == name:
            return _parse_arguments(function.args)
    identifiers = {
        getattr(node, "asname", None) or getattr(node, "name", None) or getattr(node, "id", "")
        for node in ast.walk(tree)
    }
    if not identifiers & {name.partition(".")[0], "*", "__getattr__"}:
        hint = format_suggestion(name, [function.name for function in functions])
        raise InputError(f"{module} has no '{name}'; {hint}")
    return None


def _parse_arguments(arguments: ast.arguments) -> Signature:
    defaults, choices = {}, {}
    for option, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        defaults[option.arg] = REQUIRED if default is None else _evaluate_literal(default)
        hint = option.annotation
        if isinstance(hint, ast.Subscript) and ast.unparse(hint.value).endswith("Literal"):
            values = _evaluate_literal(hint.slice)
            if isinstance(values, tuple):
                choices[option.arg] = values
    return Signature(
        inputs=[parameter.arg for parameter in arguments.args],
        option_defaults=defaults,
        accepts_any_keyword=arguments.kwarg is not None,
        option_choices=choices,
    )


def _evaluate_literal(node: ast.expr) -> Any:
    """Return the value of `node`, or None if it is not a literal."""
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None
