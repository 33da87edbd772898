"""Adopt or retrain stored models whose jobs have changed only in Unmask's own code."""

import json
from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from functools import cached_property
from importlib.metadata import version
from typing import Any

from unmask import registry
from unmask.errors import UnmaskError
from unmask.jobs.graph import kinds
from unmask.jobs.graph.job import Job
from unmask.jobs.graph.kinds import ADOPTABLE_KINDS, DATA_KINDS
from unmask.jobs.hashing.code_version import get_package_digest
from unmask.jobs.hashing.dependencies import serialize_dependencies
from unmask.jobs.hashing.digests import compute_value_digest
from unmask.jobs.store.job_store import JobStore
from unmask.jobs.store.records import RECORD, JobResult
from unmask.options import REMOVED_OPTIONS
from unmask.step_size import ABSOLUTE_STEP_SIZE, RELATIVE_STEP_SIZE

MAX_NAMES_SHOWN = 8
REPLACED_RECIPE_MESSAGE = (
    "the recipe of {} has changed, so they must be trained again. To keep an earlier model, copy "
    "its model.safetensors out of artifacts/defend and list it in evaluate.imported. Then run: "
    "unmask store --adopt (which keeps all other models), or unmask store --retrain"
)
UNVERIFIABLE_NOTE = (
    "Records from before 0.7.0 do not show whether your own recipes or architectures have been "
    "edited since; adopting assumes that they have not."
)


class Decision(StrEnum):
    ADOPT = "adopt"
    RETRAIN = "retrain"


class DecisionRequiredError(UnmaskError):
    """Stored models would be trained again although only Unmask has changed."""


class Adoption:
    """A decision holds for one installation of Unmask, and applies to all of its jobs.

    Args:
        store: Its local results are the candidates.
        exported: The results in the stages' outputs, which are preferred. Read on demand.
    """

    def __init__(self, store: JobStore, exported: Iterable[JobResult] = ()) -> None:
        self._store = store
        self._exported = exported
        self._decision_path = store.state_directory / "upgrade.json"
        self._is_decision_fresh = False

    @cached_property
    def decision(self) -> Decision | None:
        try:
            return Decision(json.loads(self._decision_path.read_text())[get_package_digest()])
        except OSError, ValueError, LookupError:
            return None

    def save_decision(self, decision: Decision) -> None:
        self._decision_path.write_text(json.dumps({get_package_digest(): decision}) + "\n")
        self.decision, self._is_decision_fresh = decision, True

    def resolve(self, jobs: Iterable[Job]) -> list[Job]:
        """Apply the decision to those of `jobs` that have a predecessor; return the adopted ones.

        Raises:
            DecisionRequiredError: There are such jobs, and no decision.
        """
        missing = {job.key: job for job in reversed(list(jobs)) if self._is_missing(job)}
        if not missing or self.decision == Decision.RETRAIN:
            return []
        pairs = [(job, self.find_predecessor(job)) for job in reversed(missing.values())]
        adoptable = [(job, predecessor) for job, predecessor in pairs if predecessor]
        # The user's code may have been edited since an earlier command decided.
        is_unverifiable = any(_lacks_user_digest(*pair) for pair in adoptable)
        if not self.decision and (names := self._list_jobs_with_replaced_recipe(missing.values())):
            raise DecisionRequiredError(REPLACED_RECIPE_MESSAGE.format(_format_names(names)))
        if (adoptable and not self.decision) or (is_unverifiable and not self._is_decision_fresh):
            raise DecisionRequiredError(_format_decision_request(adoptable))
        if names := [job.name for job in missing.values() if self._has_reprocessed_inputs(job)]:
            raise DecisionRequiredError(
                "this Unmask prepares different images from your data than the version that "
                f"trained {_format_names(names)}; to train them again, run: unmask store --retrain"
            )
        for job, predecessor in adoptable:
            self._adopt(job, predecessor)
        return [job for job, _ in adoptable]

    def list_candidates(self, job: Job) -> list[JobResult]:
        """Return the stored results with the job's parameters, whatever their code and inputs."""
        return self._results_by_spec[_get_spec_digest(job.kind, job.spec)]

    def find_predecessor(self, job: Job) -> JobResult | None:
        for candidate in self.list_candidates(job):
            has_same_inputs = candidate.record.inputs == job.input_digests
            if has_same_inputs and self._has_same_user_code(candidate, job):
                return candidate
        return None

    def _is_missing(self, job: Job) -> bool:
        return job.kind in ADOPTABLE_KINDS and self._store.get(job) is None

    def _list_jobs_with_replaced_recipe(self, jobs: Iterable[Job]) -> list[str]:
        """A stored training with an option that has since been removed used an earlier loss."""
        specs = [result.record.spec for result in self._results]
        recipes = {
            recipe
            for recipe, option in REMOVED_OPTIONS
            if any(spec.get("recipe") == recipe and option in spec["options"] for spec in specs)
        }
        return [job.name for job in jobs if job.spec.get("recipe") in recipes]

    def _has_same_user_code(self, result: JobResult, job: Job) -> bool:
        """Format 1 has no digest of the user's code. A result of the same Unmask is no match."""
        return (
            result.record.unmask_digest != job.code.unmask_digest
            and result.record.user_digest in (job.code.user_digest, None)
            and not self._store.checker.find_changed(result.dependencies)
            and result.key not in self._adopted_unversioned_keys
        )

    def _has_reprocessed_inputs(self, job: Job) -> bool:
        """Whether a stored training differs only in inputs that were made from the same sources."""

        def get_origins(inputs: dict[str, str]) -> dict[str, set[str]]:
            return {
                name: self._origins_by_digest[digest] | {digest} for name, digest in inputs.items()
            }

        if job.kind != kinds.TRAINING.name or self.find_predecessor(job):
            return False
        origins = get_origins(job.input_digests)
        for result in self.list_candidates(job):
            stored_origins = get_origins(result.record.inputs)
            is_same_source = origins.keys() == stored_origins.keys() and all(
                origins[name] & stored_origins[name] for name in origins
            )
            if is_same_source and result.record.inputs != job.input_digests:
                return True
        return False

    def _adopt(self, job: Job, predecessor: JobResult) -> None:
        record = predecessor.record
        adopted = {"from": predecessor.key, "by_version": version("unmask")}
        with self._store.create_staging_directory() as staging_path:
            predecessor.copy_files_to(staging_path)
            self._store.commit(
                job,
                staging_path,
                predecessor.result,
                record.environment,
                predecessor.dependencies,
                adopted=adopted,
            )

    @cached_property
    def _results(self) -> list[JobResult]:
        """The exported ones first, and then the newest."""
        results = list(filter(None, map(self._store.get_by_key, self._store.list_local_keys())))
        results.sort(key=lambda result: -(result.directory / RECORD).stat().st_mtime_ns)
        return sorted(results, key=lambda result: result.key not in self._exported_keys)

    @cached_property
    def _exported_keys(self) -> set[str]:
        return {result.key for result in self._exported}

    @cached_property
    def _results_by_spec(self) -> dict[str, list[JobResult]]:
        results = defaultdict(list)
        for result in self._results:
            if result.record.kind in ADOPTABLE_KINDS:
                spec_digest = _get_spec_digest(result.record.kind, _migrate_spec(result))
                results[spec_digest].append(result)
        return results

    @cached_property
    def _adopted_unversioned_keys(self) -> set[str]:
        """Results of format 1 whose user code has been pinned by adopting one of their kind."""
        records = (result.record for result in self._results)
        adopted = {record.adopted["from"] for record in records if record.adopted}
        keys = set[str]()
        for results in self._results_by_spec.values():
            unversioned = {result.key for result in results if result.record.user_digest is None}
            if unversioned & adopted and _names_user_code(results[0].record.spec):
                keys |= unversioned
        return keys

    @cached_property
    def _origins_by_digest(self) -> dict[str, set[str]]:
        """For each prepared file, what it was made from, apart from Unmask's code."""
        origins = defaultdict(set)
        for record in (result.record for result in self._results):
            if record.kind in DATA_KINDS:
                user_code = [record.user_digest or "", serialize_dependencies(record.dependencies)]
                for name, digest in record.files.items():
                    origins[digest].add(
                        compute_value_digest([name, record.spec, record.inputs, user_code])
                    )
        return origins


def _get_spec_digest(kind: str, spec: dict[str, Any]) -> str:
    return compute_value_digest([kind, spec])


def _migrate_spec(result: JobResult) -> dict[str, Any]:
    """Convert a spec of record format 1 to the current format."""
    spec = dict(result.record.spec)
    if "naive" in spec:
        spec["naive"] = {name: value for name, value in spec["naive"].items() if name != "code"}
    if "step_size" in (options := spec.get("i_fgs", {})):
        spec["i_fgs"] = {
            "steps": options["steps"],
            RELATIVE_STEP_SIZE: options["step_size"],
            ABSOLUTE_STEP_SIZE: None,
        }
    return spec


def _lacks_user_digest(job: Job, predecessor: JobResult) -> bool:
    return bool(job.code.user_files) and predecessor.record.user_digest is None


def _names_user_code(spec: dict[str, Any]) -> bool:
    names = spec.get("recipe", ""), spec.get("naive", spec).get("architecture", "")
    return any(map(registry.is_reference, names))


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_NAMES_SHOWN
    listed_names = ", ".join(names[:MAX_NAMES_SHOWN])
    return f"{listed_names} and {omitted_count:,} more" if omitted_count > 0 else listed_names


def _format_decision_request(pairs: list[tuple[Job, JobResult]]) -> str:
    lines = [
        "Unmask's own code has changed since these were computed, and nothing else has: "
        f"{_format_names([job.name for job, _ in pairs])}. Choose one, then run this again:",
        "  unmask store --adopt      keep them; they are evaluated again",
        "  unmask store --retrain    train them again",
    ]
    if any(_lacks_user_digest(*pair) for pair in pairs):
        lines.append(UNVERIFIABLE_NOTE)
    return "\n".join(lines)
