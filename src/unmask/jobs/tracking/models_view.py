"""The saved view of MLflow's UI that shows one row for each model.

The UI reads an experiment's kind and its saved views from the experiment's tags.
"""

import json
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

VIEW_TAG, VIEW_NAME = "view", "models"  # the view lists the runs with this tag
EVALUATION_TAG = "unmask.evaluation"  # the digest of the evaluation on a pipeline model's run
KIND_TAG, MODEL_TRAINING_KIND = "mlflow.experimentKind", "custom_model_development"
SAVED_VIEW_TAG = f"mlflow.sharedViewState.{VIEW_NAME}"
# In pixels, to fit a laptop's screen. The UI omits a column for which no run has a value.
FIXED_COLUMN_WIDTHS = {"attributes.`Run Name`": 250, "runDateAndNestInfo": 45}
COLUMN_WIDTHS = {
    "params.`delta`": 65,
    "params.`eta`": 55,
    "params.`beta`": 60,
    "metrics.`clean_accuracy`": 130,
    "metrics.`pgd_accuracy`": 120,
    "metrics.`robust_accuracy`": 150,
    "metrics.`masking_gap`": 135,
    "metrics.`robust_or_rejected`": 160,
    "tags.`split`": 90,
    "tags.`verdict`": 140,
    "tags.`sweep`": 100,
}


def ensure_models_view(client: MlflowClient, experiment: Experiment) -> None:
    """Set the experiment's kind and save the view, unless the user has chosen otherwise."""
    experiment_id = experiment.experiment_id
    if "inferred" in experiment.tags.get(KIND_TAG, "no_inferred_type"):
        client.set_experiment_tag(experiment_id, KIND_TAG, MODEL_TRAINING_KIND)
    if SAVED_VIEW_TAG not in experiment.tags:
        _add_earlier_models(client, experiment_id)
        client.set_experiment_tag(experiment_id, SAVED_VIEW_TAG, _serialize_view())


def format_view_path(experiment_id: str) -> str:
    query = f"viewStateShareKey={VIEW_NAME}&workflowType=machine_learning"
    return f"/#/experiments/{experiment_id}/runs?{query}"


def _add_earlier_models(client: MlflowClient, experiment_id: str) -> None:
    """Tag the pipeline's models that were logged before the view existed."""
    evaluated_filter = f"tags.`{EVALUATION_TAG}` != ''"
    for run in client.search_runs([experiment_id], evaluated_filter, max_results=50_000):
        client.set_tag(run.info.run_id, VIEW_TAG, VIEW_NAME)
        client.set_tag(run.info.run_id, "split", "test")


def _serialize_view() -> str:
    state = {
        "searchFilter": f"tags.{VIEW_TAG} = '{VIEW_NAME}'",
        "orderByKey": "metrics.`robust_accuracy`",
        "orderByAsc": False,
        "selectedColumns": list(COLUMN_WIDTHS),
        "columnOrder": [*FIXED_COLUMN_WIDTHS, *COLUMN_WIDTHS],
        "columnWidths": FIXED_COLUMN_WIDTHS | COLUMN_WIDTHS,
        "runsHiddenMode": "SHOW_ALL",  # by default, charts show only the first ten runs
    }
    created_ms = int(time.time() * 1000)
    return json.dumps({"name": "Models", "createdAt": created_ms, "state": json.dumps(state)})
