"""Single jobs with user code, computed in this process as a reused worker computes them."""

import os
import py_compile
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.in_process import compute_missing_jobs
from benchmarks.tiny_project import TinyProject
from unmask import UnmaskError
from unmask.jobs.execution.compute import compute_job
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.store.job_store import JobStore
from unmask.jobs.workspace import Workspace

RECIPE = """
import os, tempfile, threading
from pathlib import Path
import numpy as np, torch
from unmask.defenses.recipes.natural import natural

def build():
{body}
    return natural()
"""


@pytest.fixture
def create_job(tmp_path, monkeypatch):
    """Returns a function from the body of a recipe to its training job and the store."""
    defend = {"mine": {"recipe": "mine.py:build"}}
    project = TinyProject(tmp_path).create(defend=defend, evaluate={}, train__epochs=4)
    monkeypatch.chdir(project.workspace)

    def create(body):
        Path("mine.py").write_text(RECIPE.format(body=textwrap.indent(body, "    ")))
        experiment = Experiment(Workspace.from_cwd())
        compute_missing_jobs([experiment.model_jobs.dataset_job], experiment.store)
        return next(experiment.iter_job_batches("defend"))[0], experiment.store

    return create


def run_job(job, store, progress=lambda _: None):
    return store.get_by_key(compute_job(job, store, "cpu", progress))


def is_stored(job, store):
    """Use a new store without cached digests, as the next command would."""
    return JobStore(store.state_directory).get(job) is not None


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("open('extra/0.txt').close()", "extra/0.txt"),
        ("np.loadtxt('extra/0.txt')", "extra/0.txt"),
        ("torch.from_file('extra/0.txt', size=1, dtype=torch.uint8)", "extra/0.txt"),
        (
            "(t := threading.Thread(target=Path('extra/0.txt').read_text)).start(); t.join()",
            "extra/0.txt",
        ),
        ("list(Path('extra').glob('*.txt'))", "extra/new.txt"),
        ("os.path.exists('extra/new.txt')", "extra/new.txt"),
        ("try: open('extra/new.txt')\nexcept OSError: pass", "extra/new.txt"),
        ("[open(f'extra/{index}.txt').close() for index in range(40)]", "extra/39.txt"),
        ("import shutil; shutil.copy('extra/0.txt', 'copy.txt')", "extra/0.txt"),
        ("open('extra/0.txt', 'r+').read()", "extra/0.txt"),
        ("exec(open('plugin.py').read())", "plugin.py"),
    ],
)
def test_recorder_invalidates_the_result_when_a_dependency_changes(body, name, create_job):
    Path("extra").mkdir()
    for index in range(40):
        Path(f"extra/{index}.txt").write_text("1")
    job, store = create_job(body)
    assert len(run_job(job, store).dependencies) <= 2 and is_stored(job, store)
    Path(name).write_text("X = 2")
    assert not is_stored(job, store)


@pytest.mark.parametrize(
    "body",
    [
        "with open('log.txt', 'a') as file: file.write('step')\nopen('log.txt').close()",
        "if not Path('cache.pt').exists(): torch.save(1, 'cache.pt')",
        "with tempfile.TemporaryDirectory() as d: torch.save(1, f'{d}/a'); torch.load(f'{d}/a')",
        "import scipy.stats, importlib.metadata as m; m.version('torch')",
        "open('/proc/cpuinfo').close()",
        "os.mkdir('runs'); index = len(os.listdir('runs')); open(f'runs/{index}', 'w').close()",
        "open('.gitignore').close()",
    ],
)
def test_recorder_ignores_job_outputs_and_library_files(body, create_job):
    job, store = create_job(body)
    assert run_job(job, store).key == job.key


def test_recorder_records_import_time_reads_for_every_job(create_job):
    Path("plugin.py").write_text("open('offset.txt').close()\n")
    job, store = create_job("import plugin")
    for seed in (0, 1):
        result = run_job(replace(job, spec=job.spec | {"seed": seed}), store)
        assert [dependency.name for dependency in result.dependencies] == ["offset.txt"]


def test_compute_job_rejects_user_code_edited_after_submission(create_job):
    job, store = create_job("value = 1")
    original = Path("mine.py").read_text()
    Path("mine.py").write_text(original.replace("value = 1", "value = 2"))
    with pytest.raises(UnmaskError, match=r"mine\.py changed"):
        run_job(job, store)
    Path("mine.py").write_text(original)
    assert not is_stored(job, store)
    assert run_job(job, store).key == job.key


def test_compute_job_rejects_unmask_code_edited_after_submission(create_job):
    job, store = create_job("pass")
    checksums = job.code.unmask_checksums | {"training/trainer.py": "of other code"}
    with pytest.raises(UnmaskError, match=r"trainer\.py changed"):
        run_job(replace(job, code=replace(job.code, unmask_checksums=checksums)), store)


def test_compute_job_ignores_stale_bytecode(create_job):
    job, store = create_job("assert __import__('plugin').VALUE == 2")
    status = Path("plugin.py").stat()
    py_compile.compile("plugin.py")
    Path("plugin.py").write_text("VALUE = 2\n")
    os.utime("plugin.py", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [dependency.name for dependency in run_job(job, store).dependencies] == ["plugin.py"]


def test_compute_job_fails_if_a_dependency_changes_during_the_job(create_job):
    job, store = create_job("open('offset.txt').close()")
    with pytest.raises(UnmaskError, match=r"offset\.txt changed"):
        run_job(job, store, lambda _: Path("offset.txt").write_text("other"))
    assert not is_stored(job, store)


@pytest.mark.parametrize("is_edited", [False, True])
def test_compute_job_resumes_only_with_unchanged_dependencies(is_edited, create_job):
    def interrupt_training(fraction):
        if fraction >= 0.6:
            raise InterruptedError

    job, store = create_job("open('offset.txt').close()")
    fractions = []
    with pytest.raises(InterruptedError):
        run_job(job, store, interrupt_training)
    if is_edited:
        Path("offset.txt").write_text("other")
    run_job(job, store, fractions.append)
    assert (min(fractions) < 0.5) == is_edited
    assert not list((store.state_directory / "unfinished").iterdir())


def test_dataset_job_fails_if_its_source_changed_after_hashing(create_job):
    _, store = create_job("pass")
    job = Experiment(Workspace.from_cwd()).model_jobs.dataset_job
    Path("data/images/class-0/0.png").unlink()
    with pytest.raises(UnmaskError, match="images changed"):
        run_job(job, store)
