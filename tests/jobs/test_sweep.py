"""A sweep's decisions, with jobs computed in this process. The integration tests use Ray."""

import asyncio

import pytest
from helpers.evaluations import create_metrics

from benchmarks.commands import create_workspace, set_params
from benchmarks.in_process import create_inline_job_runner
from unmask import InputError
from unmask.jobs.commands.init_workspace import init_workspace
from unmask.jobs.config.loader import parse_yaml
from unmask.jobs.graph.experiment import Experiment
from unmask.jobs.graph.job import JobsFailedError
from unmask.jobs.sweep.controller import SweepController
from unmask.jobs.sweep.params_update import apply_trial_params
from unmask.jobs.sweep.ranking import TrialRanking
from unmask.jobs.sweep.replay import is_search_stored, replay_search
from unmask.jobs.sweep.search import iter_variants
from unmask.jobs.sweep.search_space import SearchSpace
from unmask.jobs.sweep.trial import SweepTrial
from unmask.jobs.sweep.trial_runner import TrialRunner
from unmask.jobs.tracking.model_metrics import average_metrics
from unmask.jobs.workspace import Workspace
from unmask.reporting.summary import ModelEvaluation

SMALL_PARAMS = {
    "threat__eps": 0.15,
    "data": {"source": "mnist-5k", "train": 400, "validation": 24, "test": 24},
    "outliers": {},
    "model": {"architecture": "mlp", "options": {"width": 16}},
    "train__epochs": 4,
    "surrogate__beta": [],
    "defend": {"madry": {"steps": 1}},
    "evaluate": {},
}


@pytest.fixture
def create_experiment(tmp_path, monkeypatch):
    """A factory of small experiments with a sweep. They share one workspace and its store."""
    monkeypatch.chdir(create_workspace(tmp_path))

    def create(space, overrides=None, **sweep_settings):
        params = SMALL_PARAMS | (overrides or {})
        set_params(tmp_path, **params, sweep={"space": space, **sweep_settings})
        return Experiment(Workspace.from_cwd())

    return create


def run_sweep(experiment, failing_name=""):
    """Run the sweep, and fail each batch with a job whose name contains `failing_name`.

    Returns:
        The controller, the best trial's test jobs by seed, and the jobs that were computed.
    """
    computed_jobs = []

    async def run_jobs(jobs):
        if failing_name and any(failing_name in job.name for job in jobs):
            raise JobsFailedError("injected failure")
        computed_jobs.extend(job for job in jobs if experiment.store.get(job) is None)
        await create_inline_job_runner(experiment.store)(jobs)

    controller = SweepController(experiment, SearchSpace(experiment), run_jobs)
    return controller, asyncio.run(controller.run(replay_search)), computed_jobs


@pytest.mark.parametrize(
    ("space", "overrides", "message"),
    [
        ({}, {}, "name a parameter to vary"),
        ({"detla": [0, 0.5]}, {}, "sweep.space: unknown option 'detla'; did you mean 'delta'"),
        ({"delta": [0, 0.95]}, {}, r"sweep.space.delta: 0.95 must be below 0.9.*delta=0.95\)"),
        ({"delta": {"min": 0, "max": 1}}, {}, "must be below 0.9"),
        ({"delta": {"min": 0, "max": 0.5, "log": True}}, {}, "with log, above 0"),
        ({"delta": []}, {}, "at least one value"),
        ({"train.lr.x": [1]}, {}, "lr"),
        ({"evaluate.thorough": [True, False]}, {}, "all trials must share this"),
        ({"data.keep": [[0, 1], [1, 2]]}, {}, "all trials must share this"),
        ({"seeds": [0, 1]}, {}, "all trials must share this"),
        ({"wrap": ["input-noise", "max-softmax"]}, {}, "only some trials may reject"),
        ({"delta": [0]}, {"data__validation": 0}, "data.validation: a sweep needs validation"),
        ({"delta": [0]}, {"defend": {"madry": {}, "trades": {}}}, "sweep.defence: name the"),
    ],
)
def test_search_space_rejects_invalid_configuration(space, overrides, message, create_experiment):
    with pytest.raises(InputError, match=message):
        SearchSpace(create_experiment(space, overrides)).validate_and_get_max_workers()


def test_search_space_varies_training_and_network_only_for_swept_defense(create_experiment):
    overrides = {"surrogate__beta": [1], "defend": {"madry": {"steps": [1, 2], "delta": [0.1]}}}
    experiment = create_experiment({"train.lr": [0.5], "model.options.width": [8]}, overrides)
    space = SearchSpace(experiment)
    names = [dimension.name for dimension in space.dimensions]
    assert names == ["train.lr", "model.options.width", "steps"]

    trial_experiment, model = space.build_experiment(list(space.iter_grid())[1])
    spec = model.training_spec
    assert (spec["train"]["lr"], spec["network"]["width"]) == (0.5, 8)
    assert (spec["options"]["steps"], spec["options"]["delta"]) == (2, 0.1)
    assert (
        trial_experiment.spec.trained_surrogates[0].training_spec
        == experiment.spec.trained_surrogates[0].training_spec
    )


def test_random_sampler_follows_ranges_and_seed(create_experiment):
    ranges = {
        "train.lr": {"min": 1e-4, "max": 1, "log": True},
        "steps": {"min": 1, "max": 3},
        "delta": {"min": 0, "max": "4/5"},
    }

    def sample_params(seed):
        space = SearchSpace(create_experiment(ranges, {"seeds": [seed]}, trials=300))
        return list(map(space.round_config, iter_variants(space)))

    samples = sample_params(0)
    assert samples == sample_params(0) != sample_params(1)
    assert {params["steps"] for params in samples} == {1, 2, 3}
    assert sum(params["train.lr"] < 0.01 for params in samples) == pytest.approx(150, abs=30)
    assert sum(params["delta"] < 0.2 for params in samples) == pytest.approx(75, abs=25)


def test_optuna_sampler_converges_to_known_optimum(create_experiment):
    experiment = create_experiment({"delta": {"min": 0, "max": 0.8}}, search="optuna", trials=40)

    class DistanceRunner:
        async def advance_trial(self, space, params, progress):
            return {"score": -abs(params["delta"] - 0.6), "done": True}

    all_params = asyncio.run(replay_search(SearchSpace(experiment), DistanceRunner()))
    errors = [abs(params["delta"] - 0.6) for params in all_params]
    assert sorted(errors[20:])[10] < 0.12  # with random sampling, the median is 0.2


def create_trial(number, model_key, robust_indices, pgd_robust_indices=None, correct_count=20):
    """Return a trial on 20 images, of which the first `correct_count` are correct when clean."""

    def create_trial_metrics(attack, indices):
        broken_by = ["margin" if index < correct_count else "clean" for index in range(20)]
        for index in indices:
            broken_by[index] = ""
        clean_right = [index < correct_count for index in range(20)]
        return create_metrics(attack, (), 20, eps=0.1, clean_right=clean_right, broken_by=broken_by)

    audit = create_trial_metrics("audit", robust_indices)
    attacks = {"pgd": create_trial_metrics("pgd", pgd_robust_indices or robust_indices)}
    evaluation = ModelEvaluation("", audit, attacks, rejection_rates={}, pgd_name="pgd")
    return SweepTrial(str(number), {}, quick_evaluations={model_key: evaluation})


def test_ranking_uses_audit_and_puts_near_chance_model_last():
    masked = create_trial(0, "a", range(1), pgd_robust_indices=range(18))
    robust = create_trial(1, "b", range(8))
    near_chance = create_trial(2, "constant", range(2), correct_count=2)
    trials = [masked, robust, near_chance]
    ranked_trials = TrialRanking(trials, "robust_accuracy").ranked_trials
    assert ranked_trials == [robust, masked, near_chance]
    assert TrialRanking(trials, "masking_gap").ranked_trials[0] is masked


def test_ranking_pools_attacks_on_same_model():
    weak_attack = create_trial(0, "same", range(15))
    strong_attack = create_trial(1, "same", range(3, 8))
    ranking = TrialRanking([weak_attack, strong_attack], "robust_accuracy")
    assert ranking.ranked_trials[0] is strong_attack
    assert average_metrics(ranking.get_worst_cases(weak_attack))["robust_accuracy"] == 0.25


@pytest.fixture
def run_scripted_sweep(create_experiment, monkeypatch):
    """A function that sweeps δ, given the indices that each audit leaves robust, by δ."""

    def run(quick_indices, thorough_indices, **sweep_settings):
        async def evaluate_stub(_, trial, thorough):
            delta = trial.params["delta"]
            robust_indices = thorough_indices[delta] if thorough else quick_indices[delta]
            return create_trial(0, str(delta), robust_indices).quick_evaluations

        monkeypatch.setattr(TrialRunner, "evaluate_on_validation_split", evaluate_stub)
        space = {"delta": list(quick_indices)}
        return run_sweep(create_experiment(space, {"train__epochs": 1}, **sweep_settings))

    return run


def test_controller_gives_tie_no_winner_and_no_test(run_scripted_sweep):
    indices = {0: range(5), 0.1: range(9), 0.2: range(9)}
    controller, test_jobs, computed_jobs = run_scripted_sweep(indices, indices, finalists=1)
    assert [trial.params["delta"] for trial in controller.rank_trials().best_trials] == [0.1, 0.2]
    assert not test_jobs and {job.kind for job in computed_jobs} == {"task", "train"}


def test_controller_resolves_tie_by_thorough_audit(run_scripted_sweep):
    quick_indices, thorough_indices = {0: range(9), 0.1: range(9)}, {0: range(9), 0.1: range(4)}
    _, (test_jobs,), _ = run_scripted_sweep(quick_indices, thorough_indices, finalists=1)
    assert test_jobs.name == "madry delta=0"


def test_controller_without_finalists_runs_no_thorough_audit(run_scripted_sweep):
    controller, (test_jobs,), _ = run_scripted_sweep({0: range(5), 0.1: range(9)}, {}, finalists=0)
    assert not any(trial.thorough_evaluations for trial in controller.trials)
    assert test_jobs.name == "madry delta=0.1" and not test_jobs.audit_jobs[0].spec["thorough"]


def test_config_of_own_tuner_must_choose_among_listed_values(create_experiment):
    experiment = create_experiment({}, {"defend": {"madry": {"steps": [1, 2]}}})
    with pytest.raises(InputError, match="add steps to param_space"):
        SearchSpace.from_config(experiment, {"delta": 0.1})
    space = SearchSpace.from_config(experiment, {"delta": 0.123456, "steps": 2})
    assert list(space.iter_grid()) == [{"delta": 0.123456, "steps": 2}]


def test_controller_demotes_trials_that_quick_audit_overestimates(run_scripted_sweep):
    quick_indices = {0: range(18), 0.1: range(17), 0.2: range(12), 0.3: range(5)}
    thorough_indices = {0: range(2), 0.1: range(3), 0.2: range(11)}
    controller, (test_jobs,), _ = run_scripted_sweep(quick_indices, thorough_indices)
    ranking = controller.rank_trials()
    assert [trial.params["delta"] for trial in ranking.ranked_trials] == [0.2, 0.3, 0.1, 0]
    best_metrics = average_metrics(ranking.get_worst_cases(ranking.ranked_trials[0]))
    assert best_metrics["robust_accuracy"] == 0.55
    assert test_jobs.audit_jobs[0].spec["thorough"]


def test_controller_tests_only_best_trial_and_continues_after_failure(create_experiment):
    experiment = create_experiment({"threat.eps": [0.01, 0.1, 0.2]}, finalists=1)
    controller, (test_jobs,), computed_jobs = run_sweep(experiment, failing_name="eps=0.2")
    assert [trial.error_message for trial in controller.trials] == [None, None, "injected failure"]
    attack_jobs = [job for job in computed_jobs if job.kind in ("audit", "attack")]
    assert {job.spec["threat"]["eps"] for job in attack_jobs} == {0.15}
    jobs_on_test_split = [
        job
        for job in computed_jobs
        if any(file.path.name == "test.npz" for file in job.inputs.values())
    ]
    assert jobs_on_test_split == test_jobs.jobs
    assert test_jobs.name == controller.rank_trials().ranked_trials[0].name


def test_early_stopping_prunes_poor_trials_without_changing_weights(create_experiment):
    def create_pruning_experiment():
        space = {"train.lr": [0.01, 1e-6, 1e-7]}
        return create_experiment(space, {"threat__eps": 0.02}, early_stopping=True, finalists=1)

    expected_outcomes = [(True, 2), (False, 1), (False, 1)]
    experiment = create_pruning_experiment()
    controller, (test_jobs,), computed_jobs = run_sweep(experiment)
    assert [
        (trial.is_ranked, trial.last_rung_epoch) for trial in controller.trials
    ] == expected_outcomes
    store, model_job = experiment.store, test_jobs.model_job
    assert [job for job in computed_jobs if job.kind == "train"] == [model_job]

    resumed_digest = store.require_result(model_job).get_file("model.safetensors").digest
    store.remove(model_job.key)
    asyncio.run(create_inline_job_runner(store)([model_job]))
    assert store.require_result(model_job).get_file("model.safetensors").digest == resumed_digest

    assert asyncio.run(is_search_stored(experiment, SearchSpace(experiment)))
    controller, _, computed_jobs = run_sweep(create_pruning_experiment())
    assert not computed_jobs
    assert [
        (trial.is_ranked, trial.last_rung_epoch) for trial in controller.trials
    ] == expected_outcomes


@pytest.mark.parametrize(("newline", "bom"), [("\n", ""), ("\r\n", "\ufeff")])
def test_apply_trial_params_changes_only_swept_entry(newline, bom, tmp_path, monkeypatch):
    init_workspace(tmp_path)
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "params.yaml"
    text = path.read_text().replace("natural: {}", "natural: {train: &t {lr: 1}}")
    text = text.replace("[0.75]}", "[0.75], train: *t}")
    text = text.replace("    eta:", "    train.lr: [2]\n    eta:")
    text = bom + text.replace("\n", newline)
    path.write_bytes(text.encode())
    experiment = Experiment(Workspace.from_cwd())

    apply_trial_params({"eta": 1, "delta": 0.5, "train.lr": 2}, SearchSpace(experiment), experiment)

    old_lines, new_lines = text.split(newline), path.read_bytes().decode().split(newline)
    changed_lines = [new for old, new in zip(old_lines, new_lines, strict=True) if old != new]
    assert changed_lines == ["  mask-at: {eta: [1], delta: [0.5], train: {lr: 2}}"]
    assert parse_yaml(path.read_text("utf-8-sig"))["defend"]["natural"] == {"train": {"lr": 1}}
    with pytest.raises(InputError, match="edited during the sweep"):
        apply_trial_params({}, SearchSpace(experiment), experiment)
