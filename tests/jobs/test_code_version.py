"""What the digest of a job's code covers, on a copy of the package."""

import shutil
from pathlib import Path

import pytest

from unmask import registry
from unmask.jobs.hashing import code_version, source_files

TRAIN = "unmask.jobs.tasks.train_model"
JOB_REFERENCES = {
    "madry": (TRAIN, registry.get_reference("recipe", "madry")),
    "trades": (TRAIN, registry.get_reference("recipe", "trades")),
    "mine": (TRAIN, "mine.py:loss"),
    "audit": ("unmask.jobs.tasks.audit_model",),
    "attack": ("unmask.jobs.tasks.attack_model", registry.get_reference("attack", "aa-rand")),
}
TRAININGS = {"madry", "trades", "mine"}


def compute_digests():
    for function in (
        source_files.read_source_file,
        source_files.find_imported_files,
        code_version._compute_code_version,
    ):
        function.cache_clear()
    versions = {name: code_version.get_code_version(*refs) for name, refs in JOB_REFERENCES.items()}
    return {name: (code.unmask_digest, code.user_digest) for name, code in versions.items()}


@pytest.fixture
def list_changed_jobs(tmp_path, monkeypatch):
    original = source_files.PACKAGE
    package = shutil.copytree(original, tmp_path / "unmask", ignore=shutil.ignore_patterns("*.pyc"))
    for module in (source_files, code_version):
        monkeypatch.setattr(module, "PACKAGE", package)
    monkeypatch.setattr(code_version, "REGISTRY", package / "registry.py")
    monkeypatch.setattr(code_version, "PUBLIC_API", package / "__init__.py")
    excluded = {package / path.relative_to(original) for path in code_version.EXCLUDED_FILES}
    monkeypatch.setattr(code_version, "EXCLUDED_FILES", excluded)
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("from helper import loss\nimport torch\n")
    Path("helper.py").write_text("loss = 1\n")

    def list_changed(name, edit_text=lambda text: f"{text}\nEDITED = True\n"):
        before, text = compute_digests(), Path(name).read_text()
        assert edit_text(text) != text
        Path(name).write_text(edit_text(text))
        return {job for job, digests in compute_digests().items() if digests != before[job]}

    return list_changed


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("unmask/defenses/recipes/trades.py", {"trades"}),
        ("unmask/training/trainer.py", TRAININGS),
        ("unmask/attacks/gradient_ascent.py", set(JOB_REFERENCES)),
        ("unmask/attacks/square.py", {"audit", "attack"}),
        ("unmask/evaluation/audit/scheduler.py", {"audit"}),
        ("unmask/reporting/plots.py", set()),
        ("helper.py", {"mine"}),
    ],
)
def test_source_edit_changes_only_the_jobs_that_import_the_file(name, expected, list_changed_jobs):
    assert list_changed_jobs(name) == expected


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("eot_samples=20", "eot_samples=2", {"attack"}),
        ("eot_samples: int | None = None", "eot_samples: int | None = 5", {"attack"}),
        ('versions:plus"', 'versions:plus", eot_samples=5', set()),
        ("RECIPES = {", 'RECIPES = {"new": Component("unmask.new:new"),', set()),
        ("def load_reference(", "@staticmethod\ndef load_reference(", set(JOB_REFERENCES)),
    ],
)
def test_registry_edit_changes_the_jobs_that_use_it(old, new, expected, list_changed_jobs):
    assert list_changed_jobs("unmask/registry.py", lambda text: text.replace(old, new)) == expected


def test_code_version_ignores_comments_docstrings_and_formatting(list_changed_jobs):
    def reformat(text):
        return "# A comment\n\n\n" + text.replace('"""', '"""Reworded ', 1).replace(", ", ",  ", 1)

    assert not list_changed_jobs("unmask/training/trainer.py", reformat)


def test_user_code_that_imports_the_public_api_depends_on_every_component(list_changed_jobs):
    Path("helper.py").write_text("import unmask\nloss = 1\n")
    assert "mine" in list_changed_jobs("unmask/attacks/carlini_wagner.py")
