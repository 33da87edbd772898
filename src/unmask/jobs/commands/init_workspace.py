"""`unmask init`: create a workspace from the template files."""

import shutil
from pathlib import Path

from dvc.scm import SCM, Git, SCMError

from unmask.errors import InputError
from unmask.jobs.config.preset_rendering import render_preset
from unmask.jobs.store.dvc_outputs import write_dvcignore_files
from unmask.jobs.template import TEMPLATE, copy_data_readme
from unmask.jobs.workspace import RESULT_FILES, Workspace

TEMPLATE_FILES = ("dvc.yaml", ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore")


def init_workspace(directory: Path, preset: str | None = None) -> None:
    """Create a workspace in `directory`. Raise `InputError` instead of overwriting any file."""
    params = render_preset(preset) if preset else (TEMPLATE / "params.yaml").read_text("utf-8")
    scripts = [f"pipeline/{path.name}" for path in TEMPLATE.glob("pipeline/*.py")]
    workspace = Workspace(directory, directory / ".unmask")
    paths = [directory / name for name in ("params.yaml", *TEMPLATE_FILES, *scripts)]
    paths += [workspace.results_directory / name for name in RESULT_FILES]
    for path in paths:
        if path.exists(follow_symlinks=False):
            raise InputError(f"{path} exists already; move it, or choose another directory")
    try:
        for name in (*TEMPLATE_FILES, *scripts):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(TEMPLATE / name, directory / name)
        (directory / "params.yaml").write_text(params, "utf-8")
        write_dvcignore_files(workspace)
        copy_data_readme(workspace)
    except OSError as error:
        raise InputError(f"cannot create a workspace in {directory}: {error.strerror}") from error
    try:
        SCM(str(directory)).close()
    except SCMError:
        Git.init(str(directory), _backend="dulwich").close()  # for DVC; needs no git executable
