"""`unmask upgrade`, and `unmask store --adopt` or `--retrain`."""

from unmask.errors import InputError
from unmask.jobs.locking import hold_file_lock
from unmask.jobs.migration.workspace_layout import upgrade_workspace
from unmask.jobs.session import open_session, print_lock_wait_message
from unmask.jobs.store.adoption import UNVERIFIABLE_NOTE, Decision
from unmask.jobs.sweep.replay import replay_sweep
from unmask.jobs.workspace import Workspace


def parse_decision(adopt: bool, retrain: bool) -> Decision | None:
    if adopt and retrain:
        raise InputError("pass either --adopt or --retrain")
    if adopt:
        return Decision.ADOPT
    return Decision.RETRAIN if retrain else None


def run_upgrade(decision: Decision | None) -> None:
    workspace = Workspace.from_cwd()
    with hold_file_lock(workspace.state_directory / "locks/jobs", print_lock_wait_message):
        for line in upgrade_workspace(workspace):
            print(line)
    if decision:
        apply_decision(decision)
    print("The workspace is up to date with this Unmask. Next: unmask run")


def apply_decision(decision: Decision) -> None:
    with open_session("store", is_logged=False) as session:
        session.adoption.save_decision(decision)
        if decision == Decision.RETRAIN:
            session.console.print("The next run or sweep trains its models again.")
            return
        for jobs in session.experiment.iter_data_job_batches():
            session.run_until_complete(session.run_jobs(jobs))
        adopted = session.resolve_upgrade()
        replay_sweep(
            session.experiment, lambda jobs: adopted.extend(session.adoption.resolve(jobs))
        )
        for job in adopted:
            session.console.print(f"  Adopted {job.name}")
        session.console.print(
            f"Adopted {len(adopted)} result(s); their records are marked as adopted."
        )
        if any(job.code.user_files for job in adopted):
            session.console.print(UNVERIFIABLE_NOTE)
