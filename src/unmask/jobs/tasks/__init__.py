"""One module per kind of job, each with `run(context) -> result`. `graph/kinds.py` lists them."""
