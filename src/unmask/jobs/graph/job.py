"""A job: one unit of work, and the key under which its result is cached."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeGuard

from unmask.errors import UnmaskError
from unmask.jobs.graph.kinds import JobKind, get_task_module
from unmask.jobs.hashing.code_version import CodeVersion, get_code_version
from unmask.jobs.hashing.digests import compute_value_digest
from unmask.reporting.formatting import sanitize_file_name

KEY_LENGTH = 32


class JobsFailedError(UnmaskError):
    """One or more jobs failed. The results of the other jobs are stored."""


@dataclass(frozen=True)
class InputFile:
    path: Path
    digest: str
    awaited_job: str | None = None  # for a pending input, the name of the job that will produce it

    @classmethod
    def create_pending(cls, job: Job, file_name: str) -> Self:
        """Represent an output of `job`, which has no result yet. The digest only identifies it."""
        return cls(Path(file_name), f"pending {job.key} {file_name}", job.awaited_job or job.name)


@dataclass(frozen=True)
class Job[Spec = Any, Result = Any]:
    kind: str  # the name of a `JobKind`
    name: str  # for display; not part of the key
    spec: Spec
    code: CodeVersion = field(default_factory=CodeVersion)
    inputs: dict[str, InputFile] = field(default_factory=dict)
    worker_count: int = 1  # also in `spec`, since it changes the result
    resume_key: str | None = None  # of the training job whose resume state this job extends
    is_on_cluster: bool = False  # if so, files that the job reads may not exist on the driver

    @cached_property
    def key(self) -> str:
        """Digest of kind, spec, code and inputs. The result's key adds recorded dependencies."""
        code = [self.code.unmask_digest, self.code.user_digest]
        return compute_value_digest([self.kind, self.spec, code, self.input_digests])[:KEY_LENGTH]

    @property
    def input_digests(self) -> dict[str, str]:
        return {name: file.digest for name, file in self.inputs.items()}

    @property
    def awaited_job(self) -> str | None:
        """The name of a missing upstream job, if any. Until then this job is pending: it can be
        listed, but its key is provisional, its spec may be incomplete, and it cannot run.
        """
        return next(filter(None, (file.awaited_job for file in self.inputs.values())), None)

    @property
    def directory_name(self) -> str:
        return sanitize_file_name(self.name)


def create_job[Spec, Result](
    kind: JobKind[Spec, Result],
    name: str,
    spec: Spec,
    inputs: dict[str, InputFile],
    *references: str,
) -> Job[Spec, Result]:
    """Create a job whose code version covers the task module of `kind`, and `references`."""
    code = get_code_version(get_task_module(kind.name), *references)
    return Job(kind.name, name, spec, code, inputs)


def has_kind[Spec, Result](job: Job, kind: JobKind[Spec, Result]) -> TypeGuard[Job[Spec, Result]]:
    return job.kind == kind.name
