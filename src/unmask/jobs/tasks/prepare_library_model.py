"""Download a library model and apply its preprocessing to the test images. Runs on the driver."""

from unmask.data.splits import load_test_split
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.model_loading import load_imported_model
from unmask.jobs.tasks.schemas import LibraryModelResult, LibraryModelSpec
from unmask.models.zoos.robustbench_files import get_robustbench_weights_paths


def run(context: TaskContext[LibraryModelSpec]) -> LibraryModelResult:
    spec = context.spec
    data_spec = spec["data"]
    preprocessing = load_imported_model(spec).preprocessing
    for path in get_robustbench_weights_paths(spec["model"]):
        context.track_file(path)
    if data_spec is None or preprocessing is None:
        return {}
    # The user's own weights may have been trained at `data.size`.
    is_size_different = (
        data_spec["size"] is not None and tuple(data_spec["size"]) != preprocessing.size
    )
    if spec["weights"] and is_size_different and spec["preprocessing"] != "library":
        return {}
    test_set = load_test_split(
        preprocessing.transform, preprocessing.applies_exif_orientation, **data_spec
    )
    test_set.save(context.output_directory / "test.npz")
    height, width = preprocessing.size
    return {"description": [f"{spec['model']} uses its library's transform, to {height}×{width}"]}
