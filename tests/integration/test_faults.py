"""Faults are injected into one experiment in turn; it must end as a run without faults does.

A node's death and MLflow's absence are in test_cluster.py; `benchmarks/kills.py` kills at random.
"""

import signal

import pytest

from benchmarks.commands import load_mlflow_runs, parse_finished_jobs, wait_for_output
from benchmarks.fault_injection import STEPS_PER_EPOCH, FaultInjector
from benchmarks.servers import can_mount, kill_processes, wait_until


@pytest.fixture(scope="module")
def injector(tmp_path_factory):
    return FaultInjector(tmp_path_factory.mktemp("faults"), epochs=16, run__cpus_per_job=2)


@pytest.fixture(scope="module")
def reference(injector):
    return injector.compute_reference()


def test_killed_worker_is_replaced_and_killed_driver_leaves_no_process(injector, reference):
    process = injector.start()
    injector.wait_for_steps(process, 2 * STEPS_PER_EPOCH + 2)
    injector.kill_worker()
    injector.wait_for_steps(process, 2 * STEPS_PER_EPOCH)
    injector.kill_stage()
    injector.wait_for_exit(process)
    assert process.returncode and len({pid for _, _, pid in injector.read_step_log()}) == 2


def test_sigterm_to_the_command_alone_stops_the_jobs(injector):
    process = injector.start("unmask", "run")
    injector.wait_for_steps(process, 1)
    with injector.block_training():
        process.terminate()
        injector.wait_for_exit(process)
    assert process.returncode


def test_killed_scheduler_fails_the_stage_and_leaves_no_process(injector):
    process = injector.start()
    injector.wait_for_steps(process, STEPS_PER_EPOCH + 2)
    kill_processes(injector.find_processes("scheduler_process"))
    output = injector.wait_for_exit(process)
    assert process.returncode and "the scheduler process exited" in output


def test_sigint_stops_a_blocked_job(injector):
    process = injector.start("unmask", "run")
    injector.wait_for_steps(process, STEPS_PER_EPOCH + 2)
    with injector.block_training():
        injector.signal_process_group(process, signal.SIGINT)
        output = injector.wait_for_exit(process)
    assert process.returncode and "interrupted" in output and "Traceback" not in output


def test_trial_logs_epochs_while_training_and_sigint_stops_the_sweep(tmp_path):
    data = {"source": "mnist-5k", "train": 64 * STEPS_PER_EPOCH, "validation": 20, "test": 20}
    sweep = {"space": {"train.lr": [0.003]}}
    injector = FaultInjector(tmp_path, epochs=1000, models=1, data=data, sweep=sweep)
    process = injector.start("unmask", "sweep")
    injector.wait_for_steps(process, 2 * STEPS_PER_EPOCH)
    client, runs = load_mlflow_runs(injector.workspace)
    (trial,) = (run.info for run in runs if run.data.tags["kind"] == "trial")

    def list_logged_epochs():
        return sorted(metric.step for metric in client.get_metric_history(trial.run_id, "loss"))

    wait_until(lambda: len(list_logged_epochs()) >= 8)
    assert client.get_run(trial.run_id).info.status == "RUNNING"
    injector.signal_process_group(process, signal.SIGINT)
    output = injector.wait_for_exit(process)
    assert process.returncode and "interrupted" in output and "Traceback" not in output
    assert client.get_run(trial.run_id).info.status == "KILLED"
    epochs = list_logged_epochs()
    assert epochs == list(range(1, len(epochs) + 1))


@pytest.mark.skipif(not can_mount(), reason="needs user namespaces")
def test_full_disk_is_reported(injector):
    process = injector.start_on_small_disk()
    injector.wait_for_steps(process, STEPS_PER_EPOCH + 2)
    injector.fill_disk()
    output = injector.wait_for_exit(process)
    assert process.returncode and "No space left on device" in output


def test_concurrent_run_waits_and_results_match_reference(injector, reference):
    first = injector.start("unmask", "run")
    injector.wait_for_steps(first, 1)
    second = injector.start("unmask", "run")
    wait_for_output(first)
    output = wait_for_output(second)
    assert "Waiting for another run" in output and not parse_finished_jobs(output)
    injector.check_outcome(reference)


def test_truncated_result_is_recomputed(injector, reference):
    injector.truncate_stored_file("model.safetensors")
    (recomputed,) = parse_finished_jobs(injector.check_recovery(reference))
    assert recomputed.startswith("logged")


def test_mlflow_is_rebuilt_from_the_store_of_a_moved_workspace(injector):
    def read_logged_runs(workspace):
        client, runs = load_mlflow_runs(workspace)
        return {
            run.data.tags["unmask.job"]: (
                run.info.run_name,
                run.data.params,
                {name: value for name, value in run.data.metrics.items() if name != "seconds"},
                [artifact.path for artifact in client.list_artifacts(run.info.run_id)],
            )
            for run in runs
        }

    before = read_logged_runs(injector.workspace)
    injector.workspace = moved = injector.workspace.rename(injector.workspace.with_name("moved"))
    wait_for_output(injector.start("unmask", "track"))
    assert read_logged_runs(moved) == before
    (moved / ".unmask/mlflow.db").unlink()
    injector.workspace = moved = moved.rename(moved.with_name("moved again"))
    wait_for_output(injector.start("unmask", "track"))
    assert read_logged_runs(moved) == before
