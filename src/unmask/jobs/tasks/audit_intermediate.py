"""Train up to an intermediate epoch and audit the model, so that a sweep can prune the trial."""

import warnings

from unmask.data.tensors import to_tensors
from unmask.evaluation.api import audit
from unmask.jobs.tasks.context import TaskContext
from unmask.jobs.tasks.schemas import AuditResult, IntermediateAuditSpec
from unmask.jobs.tasks.train_model import run_training


def run(context: TaskContext[IntermediateAuditSpec]) -> AuditResult | None:
    audit_options = context.spec["glance"]
    model, model_config, *_ = run_training(context, stop_epoch=audit_options["epochs"])
    if context.rank != 0:
        return None
    warnings.simplefilter("ignore")  # a partly trained model may be near chance accuracy
    images, labels = to_tensors(context.load_dataset("validation")[: audit_options["images"]])
    result = audit(
        model,
        images,
        labels,
        **audit_options["threat"],
        reject_class=model_config.reject_class,
        seed=context.spec["seed"],
        device=context.device,
    )
    return {"audit": result.to_dict()}
