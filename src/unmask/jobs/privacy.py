"""Disable the telemetry of Ray, MLflow and DVC, and redact credentials from messages.

The libraries read these environment variables at import, so set them before importing.
"""

import os
import re

# If set to 0, Ray binds to loopback only, on Linux too.
RAY_CLUSTER_MODE_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
NO_TELEMETRY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # the URL may contain a password
    "DVC_NO_ANALYTICS": "1",
}


def disable_telemetry() -> None:
    os.environ.update(NO_TELEMETRY_ENVIRONMENT)
    if "AWS_ACCESS_KEY_ID" in os.environ:  # keep the S3 client from querying EC2 metadata
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")


def redact_credentials(text: str) -> str:
    """Remove the user, password and query from every URI in `text`, with or without a scheme."""
    text = re.sub(r"://\S*@", "://", text)
    text = re.sub(r"(?<![^\s'\"(])[^\s'\"(:]*:\S*@", "", text)
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*", r"\1", text)
