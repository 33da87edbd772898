"""Locate the template files from which a workspace is created."""

import shutil

from unmask.jobs.hashing.source_files import PACKAGE
from unmask.jobs.workspace import Workspace

# A wheel contains a copy of the files; an editable installation uses the repository root.
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parents[1]


def copy_data_readme(workspace: Workspace) -> None:
    """Create `data/README.md`, unless it exists."""
    path = workspace.root / "data/README.md"
    if not path.exists(follow_symlinks=False):
        path.parent.mkdir(exist_ok=True)
        shutil.copyfile(TEMPLATE / "data/README.md", path)
