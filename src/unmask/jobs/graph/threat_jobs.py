"""Create the jobs that attack one model under one threat model, and that keep the evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from unmask import registry
from unmask.evaluation.metrics import AUDIT_NAME
from unmask.evaluation.robustness_curve import MIN_DISTANCE_LABEL
from unmask.jobs.config.evaluation_spec import AttackConfig
from unmask.jobs.config.threat_spec import EvaluationThreat
from unmask.jobs.graph import kinds
from unmask.jobs.graph.evaluation_inputs import EvaluatedModel, EvaluationInputs, list_references
from unmask.jobs.graph.job import InputFile, Job, create_job
from unmask.jobs.tasks import schemas
from unmask.jobs.tasks.file_names import EXAMPLES_FILE

type AuditJob = Job[schemas.AuditSpec, schemas.AuditResult]
type AttackJob = Job[schemas.NamedAttackSpec, schemas.AttackResult]
type DistanceJob = Job[schemas.ShardSpec, schemas.DistanceResult]
type EvidenceJob = Job[schemas.EvidenceSpec, schemas.EvidenceResult]


@dataclass(frozen=True)
class ThreatJobs:
    """The jobs of one model at one seed under one threat model. Each list has a job per shard."""

    audit_jobs: list[AuditJob]
    attack_jobs: dict[str, list[AttackJob]]  # by column name
    distance_jobs: list[DistanceJob]
    evidence_job: EvidenceJob | None

    @property
    def job_batches(self) -> tuple[list[Job], list[Job], list[Job]]:
        """Each batch depends on the results of the earlier ones."""
        return (
            [*self.audit_jobs, *chain.from_iterable(self.attack_jobs.values())],
            [*self.distance_jobs],
            [self.evidence_job] if self.evidence_job else [],
        )


class ThreatJobBuilder:
    def __init__(
        self, inputs: EvaluationInputs, model: EvaluatedModel, threat: EvaluationThreat
    ) -> None:
        self._inputs = inputs
        self._model = model
        self._threat = threat
        self._is_training_threat = threat.name is None
        self._curve_count = inputs.count_curve_images() if self._is_training_threat else 0
        self._evidence_count = inputs.count_evidence_images()
        threat_label = "" if self._is_training_threat else f" under {threat.name}"
        self._subject = f"{model.name}{threat_label} seed={model.seed}"

    def build_jobs(self, diagnostic_jobs: Mapping[str, Job]) -> ThreatJobs:
        """The evidence also covers `diagnostic_jobs`, which must have the same threat model."""
        audit_jobs = self._list_audit_jobs()
        attack_jobs = {
            config.name: self._list_attack_jobs(config)
            for config in self._threat.attacks
            if self._model.name in config.models
        }
        distance_jobs = self._list_distance_jobs(audit_jobs)
        evidence_job = self._create_evidence_job(  # in the order of `ModelEvaluation.worst_case`
            [
                (AUDIT_NAME, audit_jobs),
                *attack_jobs.items(),
                *((name, [job]) for name, job in diagnostic_jobs.items()),
                (MIN_DISTANCE_LABEL, distance_jobs),
            ]
        )
        return ThreatJobs(audit_jobs, attack_jobs, distance_jobs, evidence_job)

    def _list_audit_jobs(self) -> list[AuditJob]:
        is_thorough = self._inputs.params.evaluate.thorough
        surrogate_names = self._inputs.experiment_spec.guiding_surrogate_names[:1]
        common_spec, inputs = self._inputs.build_spec(self._model, self._threat, surrogate_names)
        references = list_references(common_spec)
        title = "thorough audit" if is_thorough else "audit"
        example_limit = max(self._evidence_count, self._curve_count)
        jobs = []
        for name, shard in self._inputs.iter_shards(f"{title} {self._subject}"):
            shard_spec = _add_shard(common_spec, shard, example_limit)
            spec: schemas.AuditSpec = {**shard_spec, "thorough": is_thorough}  # type: ignore[typeddict-item]
            if self._inputs.is_test_split and self._is_training_threat and shard[0] == 0:
                spec["saves_report_samples"] = True
            jobs.append(create_job(kinds.AUDIT, name, spec, inputs, *references))
        return jobs

    def _list_attack_jobs(self, config: AttackConfig) -> list[AttackJob]:
        guiding_names = self._inputs.experiment_spec.guiding_surrogate_names
        surrogate_names = guiding_names if config.needs_surrogate else []
        common_spec, inputs = self._inputs.build_spec(self._model, self._threat, surrogate_names)
        references = registry.get_reference("attack", config.attack), *list_references(common_spec)
        jobs = []
        for name, shard in self._inputs.iter_shards(f"attack {config.name} on {self._subject}"):
            spec: schemas.NamedAttackSpec = {
                **_add_shard(common_spec, shard, self._evidence_count),
                "attack": config.attack,
                "options": config.options,
                "eot": config.eot,
                "bare": config.bare,
            }
            jobs.append(create_job(kinds.ATTACK, name, spec, inputs, *references))
        return jobs

    def _list_distance_jobs(self, audit_jobs: Sequence[AuditJob]) -> list[DistanceJob]:
        """They start from the audit's examples alone, so that adding an attack reruns none."""
        if not self._curve_count:
            return []
        common_spec, inputs = self._inputs.build_spec(self._model, self._threat)
        references = list_references(common_spec)
        shards = self._inputs.iter_shards(f"distances {self._subject}", self._curve_count)
        jobs = []
        for (name, shard), audit_job in zip(shards, audit_jobs, strict=False):
            spec = _add_shard(common_spec, shard, self._evidence_count)
            shard_inputs = inputs | {"starts": self._find_examples_file(audit_job)}
            jobs.append(create_job(kinds.DISTANCE, name, spec, shard_inputs, *references))
        return jobs

    def _create_evidence_job(
        self, jobs_by_label: Sequence[tuple[str, Sequence[Job]]]
    ) -> EvidenceJob | None:
        if not self._evidence_count:
            return None
        common_spec, inputs = self._inputs.build_spec(self._model, self._threat)
        labels: list[str] = []
        for label, jobs in jobs_by_label:
            for job in jobs:
                if "example_stop" in job.spec:
                    inputs[f"examples {len(labels)}"] = self._find_examples_file(job)
                    labels.append(label)
        spec: schemas.EvidenceSpec = {
            **_add_shard(common_spec, (0, self._evidence_count), 0),
            "attack_labels": labels,
        }
        name = f"evidence {self._subject}"
        return create_job(kinds.EVIDENCE, name, spec, inputs, *list_references(spec))

    def _find_examples_file(self, job: Job) -> InputFile:
        return self._inputs.model_jobs.find_output_file(job, EXAMPLES_FILE)


def list_threat_check_jobs(
    inputs: EvaluationInputs, threats: Sequence[EvaluationThreat]
) -> list[Job]:
    """Return the jobs that test each mask and `quantize` on the test images, before any training.

    Raises:
        InputError: A target class does not exist.
    """
    spec, model_jobs = inputs.experiment_spec, inputs.model_jobs
    jobs: dict[str, Job] = {}
    for threat in threats:
        # A library's transform may give an imported model images of another size.
        job_by_title = {
            f"{threat.params_key} for {name}": model_jobs.create_imported_model_job(
                name, config, is_evaluated=True
            )
            for name, config in inputs.params.evaluate.imported.items()
            if threat.applies_to(name)
        }
        has_defenses = any(threat.applies_to(model.name) for model in spec.defenses)
        trained = [(threat.params_key, None)] if has_defenses else []
        for title, model_job in (*trained, *job_by_title.items()):
            inputs.describe_threat(threat, model_job)
            if threat.mask_path or threat.quantize:
                check_spec: schemas.ThreatCheckSpec = {"quantize": threat.quantize}
                files = inputs.get_image_inputs(threat, model_job)
                job = create_job(kinds.THREAT_CHECK, title, check_spec, files)
                jobs.setdefault(job.key, job)
    return list(jobs.values())


def _add_shard(
    spec: schemas.EvaluationSpec, shard: tuple[int, int], example_limit: int
) -> schemas.ShardSpec:
    """A limit outside the shard is clipped, so that changing it there changes no key."""
    shard_spec: schemas.ShardSpec = {**spec, "shard": shard}  # type: ignore[typeddict-item]
    if example_limit > shard[0]:
        shard_spec["example_stop"] = min(example_limit, shard[1])
    return shard_spec
