"""Locate and parse Python source files, and follow their imports, without running them."""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from unmask.errors import InputError

PACKAGE = Path(__file__).resolve().parents[2]


@cache
def read_source_file(path: Path) -> bytes:
    """Return the content at the first call, so that all keys of one process agree."""
    return path.read_bytes()


def parse_source_file(path: Path) -> ast.Module:
    """Return the syntax tree, which callers share and must not modify."""
    try:
        return _parse_source(read_source_file(path))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"cannot read the code in {path}: {error}") from error


def find_source_file(location: str) -> Path:
    """Return the file of `location`, which is a module name or a path that ends in `.py`."""
    path = Path(location).expanduser() if location.endswith(".py") else find_module_file(location)
    if path is None or not path.is_file():
        raise InputError(f"{location} does not exist")
    return path.resolve()


def find_module_file(name: str, search_path: list[str] | None = None) -> Path | None:
    """Return the source file of module `name`. By default, search as `import` does."""
    top_name, *submodule_names = name.split(".")
    spec = PathFinder.find_spec(
        top_name, search_path or [str(PACKAGE.parent), *sys.path, str(Path.cwd())]
    )
    if spec is None and search_path is None:
        # Editable installations may register a finder instead of a directory.
        specs = (finder.find_spec(top_name, None) for finder in sys.meta_path)
        spec = next(filter(None, specs), None)
    for submodule_name in submodule_names:
        if spec is not None:
            spec = PathFinder.find_spec(submodule_name, list(spec.submodule_search_locations or ()))
    if spec is None or spec.origin is None or not spec.origin.endswith(".py"):
        return None
    return Path(spec.origin).resolve()


@cache
def find_imported_files(path: Path, entry_directory: Path) -> list[Path]:
    """Return what `path` imports from Unmask, its own package, `entry_directory` or the cwd."""
    is_built_in = path.is_relative_to(PACKAGE)
    imported: list[Path | None] = []
    if not is_built_in:  # Unmask's own packages hold no code that computes
        parent_package = path.parents[1] if path.name == "__init__.py" else path.parent
        imported.append(parent_package / "__init__.py")
    for module, names, level in _list_import_statements(parse_source_file(path)):
        top_name = module.partition(".")[0]
        if level:
            search_path = [path.parents[level - 1]]
        elif top_name == "unmask":
            search_path = [PACKAGE.parent]
        elif is_built_in:
            continue
        else:
            packages = [parent for parent in path.parents if (parent / "__init__.py").exists()]
            package_roots = [package.parent for package in packages if package.name == top_name]
            search_path = [*package_roots, entry_directory, Path.cwd()]
        directories = list(map(str, search_path))
        module_file = (
            find_module_file(module, directories) if module else search_path[0] / "__init__.py"
        )
        submodules = [find_module_file(f"{module}.{n}".lstrip("."), directories) for n in names]
        imported += [submodule or module_file for submodule in submodules or [module_file]]
    return [file for file in imported if file and file.is_file()]


@cache
def _parse_source(source: bytes) -> ast.Module:
    return ast.parse(source)


@cache
def _list_import_statements(tree: ast.Module) -> list[tuple[str, list[str], int]]:
    statements: list[tuple[str, list[str], int]] = []
    for node in iter_statements(tree):
        if isinstance(node, ast.Import):
            statements += [(alias.name, [], 0) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            statements.append((node.module or "", [alias.name for alias in node.names], node.level))
    return statements


def iter_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but several times faster, since it does not descend into expressions."""
    yield node
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            yield from iter_statements(child)
