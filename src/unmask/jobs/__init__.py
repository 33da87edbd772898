"""The pipeline: configuration, job graph, job store, execution on Ray and MLflow tracking."""
