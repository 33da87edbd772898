"""Sphinx configuration for the API reference. An incomplete docstring is a warning."""

import inspect
import re
import textwrap

from sphinx.util import logging

import unmask
from unmask.options import get_parameters

project = "Unmask"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
default_role = "code"  # docstrings put code in single backticks
python_use_unqualified_type_names = True
autoclass_content = "both"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_use_ivar = True
html_show_copyright = False
html_show_sourcelink = False
html_theme_options = {"page_width": "1100px"}

logger = logging.getLogger(__name__)


def convert_code_fences(app, object_type, name, documented_object, options, lines):
    """Rewrite Markdown code fences, which editors render, as reStructuredText code blocks."""

    def format_code_block(match):
        indent, code = match.groups()
        return f"{indent}.. code-block:: python\n\n{textwrap.indent(code, '    ')}"

    fence_pattern = r"^( *)```python\n(.*?)^ *```$"
    text = re.sub(fence_pattern, format_code_block, "\n".join(lines), flags=re.M | re.S)
    lines[:] = text.split("\n")


def check_docstring(app, object_type, name, documented_object, options, lines):
    """Warn if a function or method omits a parameter or its return value."""
    if object_type not in ("function", "method"):
        return
    text = "\n".join(lines)  # Napoleon has already converted the sections to fields
    for parameter in get_parameters(documented_object):
        is_documented = re.search(rf"^:param [\\*]*{parameter.name}:", text, re.MULTILINE)
        if parameter.name not in ("self", "cls") and not is_documented:
            logger.warning("%s: the Args section lacks '%s'", name, parameter.name)
    return_type = inspect.get_annotations(documented_object).get("return")
    if return_type is not None and not re.search(r"^:(returns|yields):", text, re.I | re.M):
        logger.warning("%s: the Returns section is missing", name)


def check_exports(app, environment):
    """Warn if a name in `unmask.__all__` has no entry or no docstring."""
    for name in unmask.__all__:
        if f"unmask.{name}" not in environment.domains["py"].objects:
            logger.warning("unmask.%s is missing from the API reference", name)
        if not getattr(unmask, name).__doc__:
            logger.warning("unmask.%s has no docstring", name)


def setup(app):
    # Napoleon's handler has priority 500.
    app.connect("autodoc-process-docstring", convert_code_fences, priority=100)
    app.connect("autodoc-process-docstring", check_docstring, priority=900)
    app.connect("env-check-consistency", check_exports)
