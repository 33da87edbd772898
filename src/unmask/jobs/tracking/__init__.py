"""Mirror job results in MLflow."""
