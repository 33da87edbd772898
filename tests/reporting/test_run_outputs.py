"""The report and the files for a paper that a pipeline run writes."""

import hashlib
import re


def test_report_lists_every_user_file_with_its_sha256(project_snapshot):
    html = (project_snapshot / "work/results/report.html").read_text()
    digests = {name: digest for digest, name in re.findall(r"([0-9a-f]{64})  (.+)", html)}
    paths = {".../inserted.py": "library/inserted.py", ".../installed.py": "site/installed.py"}
    for name in ("recipe.py", "model.py", "neighbor.py", "plugin.py", "offset.txt", "bias.pt"):
        paths[name] = f"work/{name}"
    paths["weight.safetensors"] = "work/weight.safetensors"
    for name, path in paths.items():
        expected = hashlib.sha256((project_snapshot / path).read_bytes()).hexdigest()
        assert digests.pop(name) == expected
    splits = [f"prepared {split} images" for split in ("train", "validation", "test")]
    assert list(digests) == ["data/images", *splits]
    assert str(project_snapshot) not in html


def test_run_writes_files_for_paper(project_snapshot):
    names = {path.name for path in (project_snapshot / "work/results/paper").iterdir()}
    assert names >= {"robustness.pdf", "comparisons.tex", "classes.tex", "seeds.tex"}
