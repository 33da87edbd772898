"""Create Matplotlib figures whose files depend only on their content."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # a `$` in a user's name is literal
    "pdf.fonttype": 42,  # TrueType, since publishers reject Type 3 fonts
}
METADATA_BY_SUFFIX: dict[str, dict[str, str | None]] = {
    ".png": {"Software": "Unmask"},
    ".pdf": {"Creator": "Unmask", "Producer": None, "CreationDate": None},
}


def list_figure_paths(png_path: Path) -> list[Path]:
    """Return `png_path`, and the path of the same figure as PDF."""
    return [png_path, png_path.with_suffix(".pdf")]


@contextmanager
def create_figure(
    paths: Sequence[Path], size: tuple[float, float], dpi: int = 100
) -> Iterator[Figure]:
    """Yield a figure of `size` inches, and save it to each PNG or PDF path when the block ends."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(RC_PARAMS):
        figure = Figure(size, dpi, layout="constrained")
        yield figure
        for path in paths:
            figure.savefig(path, dpi=dpi, metadata=METADATA_BY_SUFFIX[path.suffix.lower()])
            figure.set_layout_engine(None)  # the layout is most of the cost, so it is computed once
