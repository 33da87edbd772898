"""The tables that `unmask.save_findings` writes."""

import csv

import pytest

import unmask
from unmask.diagnostics.result import Findings


def test_save_findings_lists_row_of_later_seed_before_audit(tmp_path):
    def create_findings(*inputs):
        rates = {"accuracy": 0.5, "rejection": 0.25, "error": 0.25}
        return Findings("church-windows", 4, [{"input": name} | rates for name in inputs])

    seeds = [create_findings("FGS plane", "audit"), create_findings("DeepFool plane", "audit")]
    table_path, *_ = unmask.save_findings({"a": seeds, "b": seeds[:1]}, tmp_path)
    rows = csv.DictReader(table_path.read_text().splitlines())
    assert [f"{row['model']}: {row['input']}" for row in rows] == [
        "a: FGS plane",
        "a: DeepFool plane",
        "a: audit",
        "b: FGS plane",
        "b: audit",
    ]


def test_masking_curves_rejects_empty_mapping():
    with pytest.raises(unmask.InputError, match="audits is empty"):
        unmask.masking_curves({})
