"""Digests of the code that a job names. Comments, docstrings and formatting do not count."""

import ast
import hashlib
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from unmask import registry
from unmask.jobs.hashing.digests import compute_value_digest
from unmask.jobs.hashing.source_files import (
    PACKAGE,
    find_imported_files,
    find_source_file,
    iter_statements,
    parse_source_file,
    read_source_file,
)

REGISTRY = PACKAGE / "registry.py"
PUBLIC_API = PACKAGE / "__init__.py"
# Error messages, example images and type declarations change no result.
EXCLUDED_FILES = {
    PACKAGE / "errors.py",
    PACKAGE / "reporting/image_grid.py",
    PACKAGE / "jobs/tasks/schemas.py",
}


@dataclass(frozen=True)
class CodeVersion:
    """Unmask's code and the user's have separate digests, so that an upgrade is recognizable."""

    unmask_digest: str = ""
    user_digest: str = ""
    # What a worker compares with the code that it loads. Paths are no part of any key.
    unmask_checksums: dict[str, str] = field(default_factory=dict)  # by path within the package
    user_files: dict[Path, str] = field(default_factory=dict)


def get_code_version(*references: str) -> CodeVersion:
    """Cover `references` and all that they import from Unmask, their package or their directory."""
    return _compute_code_version(Path.cwd(), references)


@cache
def _compute_code_version(_working_directory: Path, references: tuple[str, ...]) -> CodeVersion:
    files = {file for reference in references for file in find_import_closure(reference)}
    unmask_files = {file for file in files if file.is_relative_to(PACKAGE)}
    user_files = {file: get_source_digest(read_source_file(file)) for file in files - unmask_files}
    unmask_parts = [
        sorted(get_source_digest(read_source_file(file)) for file in unmask_files - {REGISTRY}),
        _get_registry_definitions(files, references) if REGISTRY in files else [],
        sorted({reference for reference in references if reference.startswith("unmask.")}),
    ]
    user_parts = sorted((file.name, digest) for file, digest in user_files.items())
    checksums = {
        file.relative_to(PACKAGE).as_posix(): get_checksum(read_source_file(file))
        for file in unmask_files
    }
    user_digest = compute_value_digest(user_parts) if user_parts else ""
    return CodeVersion(compute_value_digest(unmask_parts), user_digest, checksums, user_files)


def get_package_digest() -> str:
    """Identify this installation of Unmask, down to its comments."""
    return compute_value_digest(
        sorted(get_checksum(file.read_bytes()) for file in PACKAGE.rglob("*.py"))
    )


def find_import_closure(reference: str) -> set[Path]:
    entry_file = find_source_file(reference.rpartition(":")[0] or reference)
    closure, pending = set[Path](), [entry_file]
    while pending:
        file = pending.pop()
        if file in closure or file in EXCLUDED_FILES:
            continue
        closure.add(file)
        pending += find_imported_files(file, entry_file.parent)
        if file == PUBLIC_API:  # its functions load any built-in component by name
            records = (record for table in registry.BUILT_IN.values() for record in table.values())
            pending += [find_source_file(item.reference.rpartition(":")[0]) for item in records]
    return closure


def get_checksum(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()


@cache
def get_source_digest(source: bytes) -> str:
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:
        return get_checksum(source)
    return get_checksum(_normalize_code(tree).encode(errors="backslashreplace"))


def _normalize_code(tree: ast.AST) -> str:
    """Remove docstrings from `tree` and unparse it; unlike `ast.dump`, that rarely changes."""
    for node in iter_statements(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _has_no_effect(statement)]
    return ast.unparse(tree)


def _has_no_effect(statement: ast.AST) -> bool:
    is_literal = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_literal or isinstance(statement, ast.Pass)


def _get_registry_definitions(files: set[Path], references: tuple[str, ...]) -> list[str]:
    """Return the parts of the registry that a job uses, since every job imports that module.

    They are the definitions that `files` name, and the records of `references`.
    """
    definitions, records = _parse_registry(read_source_file(REGISTRY))
    used_records = sorted(
        code for reference, code in records if reference in references or PUBLIC_API in files
    )
    pending = {name for file in files for name in _find_registry_names(parse_source_file(file))}
    pending |= {code.partition("(")[0] for code in used_records}  # their classes
    used = set[str]()
    while pending := (pending & definitions.keys()) - used:
        used |= pending
        pending = {word for name in pending for word in re.findall(r"\w+", definitions[name])}
    return [*used_records, *(definitions[name] for name in sorted(used))]


@cache
def _parse_registry(source: bytes) -> tuple[dict[str, str], list[tuple[object, str]]]:
    """Return the code of the definitions by name, and each record's reference and code."""
    definitions = {}
    records: list[tuple[object, str]] = []
    for node in ast.parse(source).body:
        match node:
            case ast.Assign(value=ast.Dict(values=[ast.Call(), *_] as calls)):
                records += [
                    (ast.literal_eval(call.args[0]), ast.unparse(call))
                    for call in calls
                    if isinstance(call, ast.Call)
                ]
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                definitions[name] = _normalize_code(node)
    return definitions, records


@cache
def _find_registry_names(tree: ast.Module) -> set[str]:
    imports = [node for node in iter_statements(tree) if isinstance(node, ast.ImportFrom)]
    names = {a.name for node in imports if node.module == "unmask.registry" for a in node.names}
    if any(alias.name == "registry" for node in imports for alias in node.names):
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(value=ast.Name(id="registry"), attr=name):
                    names.add(name)
    return names
