"""A job's stored result: its files, and the record that describes them."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

from unmask.errors import check_format_version
from unmask.jobs.graph.job import InputFile
from unmask.jobs.hashing.dependencies import Dependency, parse_dependencies, serialize_dependencies

FORMAT = 2  # format 1 lacks `job_key`, `code` and `dependencies`
RECORD = "record.json"


@dataclass(frozen=True)
class JobRecord:
    """The contents of `record.json`."""

    key: str  # covers `job_key` and `dependencies`
    job_key: str
    kind: str
    name: str  # empty in the earliest records
    spec: dict[str, Any]
    unmask_digest: str | None  # of the job's code; both are None in format 1
    user_digest: str | None
    inputs: dict[str, str]  # digests, by input name
    dependencies: list[Dependency]
    environment: dict[str, str]
    files: dict[str, str]  # digests, by file name
    result: dict[str, Any]
    adopted: dict[str, str]  # `from` which key and `by_version`; empty for a computed result

    def to_dict(self) -> dict[str, Any]:
        data = {
            "format": FORMAT,
            "key": self.key,
            "job_key": self.job_key,
            "kind": self.kind,
            "name": self.name,
            "spec": self.spec,
            "code": {"unmask": self.unmask_digest, "user": self.user_digest},
            "inputs": self.inputs,
            "dependencies": serialize_dependencies(self.dependencies),
            "environment": self.environment,
            "files": self.files,
            "result": self.result,
        }
        return data | {"adopted": self.adopted} if self.adopted else data

    @classmethod
    def from_dict(cls, data: dict[str, Any], location: object = "this record") -> Self:
        check_format_version(data["format"], FORMAT, str(location))
        code = data.get("code", {})
        return cls(
            key=data["key"],
            job_key=data.get("job_key", data["key"]),
            kind=data["kind"],
            name=data.get("name", ""),
            spec=data["spec"],
            unmask_digest=code.get("unmask"),
            user_digest=code.get("user"),
            inputs=data["inputs"],
            dependencies=parse_dependencies(data.get("dependencies", ())),
            environment=data["environment"],
            files=dict(data["files"]),
            result=data["result"],
            adopted=data.get("adopted", {}),
        )


@dataclass(frozen=True)
class JobResult[Result = Any]:
    directory: Path
    record: JobRecord

    @property
    def key(self) -> str:
        return self.record.key

    @property
    def result(self) -> Result:
        return cast(Result, self.record.result)

    @property
    def dependencies(self) -> list[Dependency]:
        return self.record.dependencies

    @property
    def paths(self) -> list[Path]:
        return [self.directory / name for name in (*self.record.files, RECORD)]

    def get_file(self, name: str) -> InputFile:
        return InputFile(self.directory / name, self.record.files[name])

    def copy_files_to(self, directory: Path) -> None:
        for name in self.record.files:
            shutil.copyfile(self.directory / name, directory / name)


def parse_record(text: bytes, location: object) -> JobRecord | None:
    """Return None if the record is corrupt, or names anything outside its own directory."""
    try:
        record = JobRecord.from_dict(json.loads(text), location)
        has_plain_names = all(Path(name).name == name != ".." for name in record.files)
        has_plain_keys = (record.key + record.job_key).isalnum()
        return record if has_plain_names and has_plain_keys else None
    except ValueError, LookupError, TypeError, AttributeError:
        return None
