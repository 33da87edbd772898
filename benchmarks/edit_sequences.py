"""Random sequences of edits and DVC commands. After each command, the table and the weights must
be those of a fresh workspace, and every planted file must be intact.

    python -m benchmarks.edit_sequences [--first 0] [--count 200]
"""

import argparse
import json
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.commands import read_metrics, set_params
from benchmarks.forked_dvc import commit_all
from benchmarks.tiny_project import CLASS_COUNT, TEXT_FILES, WEIGHT_FILES, TinyProject

COMMANDS = (
    ["dvc", "repro"],
    ["dvc", "repro"],
    ["dvc", "repro", "--force"],
    ["dvc", "repro", "--downstream", "fingerprint"],
    ["dvc", "exp", "run", "--force"],
    ["dvc", "exp", "run"],
)
PARAMETER_VALUES = {
    "seeds": ([0], [1]),
    "threat__eps": (0.05, 0.15),
    "train__epochs": (1, 2),
    "data__test": (24, 30),
    "defend__scaled__gain": (1, 2, [1, 2]),
    "evaluate__shard": (16, 1000),
    "evaluate__attacks": ({"pgd": {"steps": 2}}, {"pgd": {"steps": 1}, "fgs": {}}, {}),
    "evaluate__imported__own": (
        {"model": "model.py:build"},
        {"model": "model.py:build", "mean": 0.3, "std": 1},
        {"model": "model.py:build", "mean": 0.3, "std": 0.4},
    ),
}


class EditSequence:
    """Each method whose name starts with `edit_` makes one random edit."""

    def __init__(self, root, seed):
        self._root, self._random = root, random.Random(seed)
        self._project = TinyProject(root / "project").create()
        self._workspace, self._planted, self.log = self._project.workspace, {}, []

    def run(self, round_count=3, edits_per_round=3):
        edits = [name for name in dir(self) if name.startswith("edit_")]
        self._run_command(COMMANDS[0])
        commit_all(self._workspace)
        for round_index in range(round_count):
            for name in ["edit_plant_file", *self._random.choices(edits, k=edits_per_round)]:
                self.log.append((name, getattr(self, name)()))
            self._run_command(self._random.choice(COMMANDS))
            self._check_invariants(self._root / f"fresh-{round_index}")

    def edit_parameter(self):
        name = self._random.choice(list(PARAMETER_VALUES))
        set_params(self._workspace, **{name: self._random.choice(PARAMETER_VALUES[name])})
        return name

    def edit_code(self):
        return self._write_file(list(TEXT_FILES))

    def edit_weights(self):
        return self._write_file(WEIGHT_FILES)

    def edit_comment(self):
        name = self._random.choice([name for name in TEXT_FILES if name.endswith(".py")])
        with (self._project.root / name).open("a") as file:
            file.write("# a comment\n")
        return name

    def edit_image(self):
        label, index = self._random.randrange(CLASS_COUNT), self._random.randrange(70)
        self._project.write_image(label, index, self._random.randrange(1000))
        return label, index

    def edit_delete_state(self):
        """The store and the outputs can each be lost."""
        name = self._random.choice([".unmask", ".unmask/store", "artifacts/defend", "results"])
        shutil.rmtree(self._workspace / name, ignore_errors=True)
        self._planted = {path: data for path, data in self._planted.items() if path.exists()}
        return name

    def edit_plant_file(self):
        """In any directory but git's, DVC's and the image source, or as a copy of a job's."""
        excluded = {".git", ".dvc", "images", "__pycache__"}
        directories = [p for p in sorted(self._workspace.glob("**/")) if not excluded & {*p.parts}]
        by_top_name = {}
        for directory in directories:
            by_top_name.setdefault(directory.relative_to(self._workspace).parts[:1], []).append(
                directory
            )
        directory = self._random.choice(self._random.choice(list(by_top_name.values())))
        name = f"planted-{len(self.log)}"
        if (directory / "record.json").exists() and self._random.random() < 0.5:
            paths = list(shutil.copytree(directory, directory.with_name(name)).rglob("*.*"))
        else:
            paths = [
                directory / self._random.choice([name, f".{name}", f"{name}/model.safetensors"])
            ]
            paths[0].parent.mkdir(exist_ok=True)
            paths[0].write_text(name)
        self._planted |= {path: path.read_bytes() for path in paths if path.is_file()}
        return str(directory.relative_to(self._workspace))

    def _write_file(self, names):
        name, value = self._random.choice(names), self._random.choice([1, 2, 3])
        self._project.write_file(name, value)
        return name, value

    def _run_command(self, command):
        self.log.append(("command", " ".join(command)))
        self._project.run(*command)

    def _check_invariants(self, fresh_root):
        fresh = self._project.copy_sources(fresh_root)
        output = fresh.run("reference")
        assert read_metrics(self._workspace) == json.loads(output.splitlines()[-1]), self.log
        manifest = json.loads((self._workspace / "artifacts/defend/.manifest.json").read_text())
        weights = {
            (self._workspace / "artifacts/defend" / name).read_bytes()
            for name in manifest
            if name.endswith("model.safetensors")
        }
        fresh_weights = fresh.workspace.glob(".unmask/store/*/model.safetensors")
        assert weights == {path.read_bytes() for path in fresh_weights}, self.log
        for path, data in self._planted.items():
            assert path.is_file() and path.read_bytes() == data, (path, self.log)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    arguments, counts, failed_seeds = parser.parse_args(), Counter(), []
    for seed in range(arguments.first, arguments.first + arguments.count):
        with tempfile.TemporaryDirectory() as directory:
            sequence = EditSequence(Path(directory), seed)
            try:
                sequence.run()
            except AssertionError as error:
                failed_seeds.append(seed)
                print(f"seed {seed}: FAILED {error}\n{sequence.log}", flush=True)
            else:
                print(f"seed {seed}: passed", flush=True)
            counts.update(name for name, _ in sequence.log)
    print(f"{len(failed_seeds)} of {arguments.count} sequences failed; {dict(counts)}")
    raise SystemExit(bool(failed_seeds))


if __name__ == "__main__":
    main()
