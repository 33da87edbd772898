"""The LaTeX tables, the detailed tables and the PDF figures."""

import csv
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from helpers.browser import Page
from helpers.evaluations import create_evaluation

from unmask.reporting import detail_tables
from unmask.reporting.curves import save_curves
from unmask.reporting.formatting import format_display_name
from unmask.reporting.html_report import HtmlReport
from unmask.reporting.latex import LatexTable, escape_latex, format_latex
from unmask.reporting.summary import Summary
from unmask.reporting.tables import format_summary_latex

SPECIAL_NAME = '[*] \\input{x} 50% #1 a_b & $x^2$ ~<|>" Müller ǰ ąþ 模型 😀\n\x00'
GREEK_NAME = "".join(map(chr, [*range(0x386, 0x3D0), 0x3F5, 0xB5]))
CLASS_NAMES = ["a&b", "λ", "third", "absent"]


@pytest.fixture(scope="module")
def report():
    """Three seeds of four models. The last model may reject."""
    evaluations = []
    models = [
        ("mask-at eta=6 delta=0.75", 95, 10),
        ("trades beta=1", 62, 60),
        (SPECIAL_NAME, 60, 58),
    ]
    for name, pgd_count, robust_count in [*models, ("dustbin", 90, 90)]:
        for seed in range(3):
            options = {"seed": 10 + seed, "reject_class": 10 if name == "dustbin" else None}
            options["true_labels"] = [0] * 50 + [1] * 30 + [2] * 20
            evaluation = create_evaluation(
                range(pgd_count + seed), range(robust_count + seed), name, **options
            )
            distances = np.where(evaluation.worst_case.is_robust, 0.45, 0.2)
            evaluations.append(replace(evaluation, min_distances=distances.tolist()))
    summary = Summary.from_evaluations(evaluations, {"pgd": "PGD-20"})
    return HtmlReport("", summary, evaluations, {}, CLASS_NAMES, "", {}, parameters="seeds: [0]")


def read_rows(report, file_name):
    return list(csv.DictReader(report.exports.files[file_name].decode().splitlines(keepends=True)))


def test_summary_latex_has_display_names_caption_and_best_figure_in_bold(report):
    latex = format_summary_latex(report.summary)
    caption = r"on 100 test images, $\ell_\infty$ $\varepsilon$ = 0.3, mean $\pm$ sd of 3 seeds"
    assert latex.count(caption) == 2
    assert r"Mask-AT ($\eta$=6, $\delta$=0.75) & " in latex
    bold_texts = set(re.findall(r"\\textbf\{(\S+)", latex))
    assert bold_texts == {"100.0", "61.0"}  # neither PGD's 96.0, nor the dustbin's 91.0


def test_escape_latex_keeps_accents_and_marks_unsupported_characters():
    assert escape_latex("é Ü ά µ 模") == r"\'{e} \"{U} $\alpha$ $\mu$ {[}U+6A21]"
    assert format_display_name("my net beta=1") == "my net (β=1)"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on the PATH")
def test_pdflatex_compiles_all_tables_and_figures(report, tmp_path):
    characters = map(chr, [*range(0x250), *range(0x2000, 0x2070), *range(0x2100, 0x2130)])
    cells = [[SPECIAL_NAME, GREEK_NAME], *([character, "1.0"] for character in characters)]
    files = report.exports.files | {
        "table.tex": format_summary_latex(report.summary).encode(),
        "long.tex": format_latex(LatexTable(cells, SPECIAL_NAME, "tab:long")).encode(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    inputs = [rf"\input{{{name}}}" for name in files if name.endswith(".tex")]
    lines = [r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}", *inputs]
    lines.append(r"\noindent\includegraphics[width=\linewidth]{curves.pdf}\end{document}")
    (tmp_path / "main.tex").write_text("\n".join(lines))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "main"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    log = (tmp_path / "main.log").read_text("latin-1")
    assert process.returncode == 0, log[-2000:]
    assert not re.search("Missing character|Overfull|Float too large", log)


def test_comparisons_are_within_groups_and_corrected(report):
    rows = read_rows(report, "comparisons.csv")
    assert [(row["defence_a"][:4], row["defence_b"][:4], row["difference"]) for row in rows] == [
        ("trad", "[*] ", "0.02"),
        ("trad", "mask", "0.5"),
        ("[*] ", "mask", "0.48"),
    ]
    smallest = min(rows, key=lambda row: float(row["p_value"]))
    expected = pytest.approx(3 * float(smallest["p_value"]), rel=0.01)
    assert float(smallest["adjusted_p_value"]) == expected
    texts = Page(report.render()).texts
    conclusions = [text for text in texts if text.startswith(("A is", "no significant"))]
    assert conclusions == ["no significant difference", "A is more robust", "A is more robust"]


def test_comparisons_count_omitted_pairs_in_correction(report, monkeypatch):
    monkeypatch.setattr(detail_tables, "MAX_COMPARED_MODELS", 2)
    (pair,) = detail_tables.compare_models(report.summary, report.exports.evaluations)
    assert pair.adjusted_p_value == min(1, 3 * pair.comparison.p_value)


def test_seed_table_has_row_per_model_and_seed(report):
    rows = read_rows(report, "seeds.csv")
    assert [(row["seed"], row["robust_accuracy"]) for row in rows[:3]] == [
        ("10", "0.1"),
        ("11", "0.11"),
        ("12", "0.12"),
    ]
    assert (rows[-1]["robust_accuracy"], rows[-1]["robust_or_rejected"]) == ("", "0.92")


def test_class_table_averages_seeds_and_marks_best_model(report):
    rows = [row for row in read_rows(report, "classes.csv") if row["defence"] == "trades beta=1"]
    assert [(row["class"], row["images"], row["robust_accuracy"]) for row in rows] == [
        ("a&b", "50", "1.0"),
        ("λ", "30", "0.366667"),
        ("third", "20", "0.0"),
    ]
    latex_row = r"$\lambda$ & 30 & 0.0 (100.0) & \textbf{36.7 (100.0)} & 30.0 (100.0) \\"
    assert latex_row in report.exports.files["classes.tex"].decode()


def test_class_table_uses_output_order_of_imported_model(report):
    report = replace(report, output_names={"trades beta=1": {2: "a&b", 1: "λ", 0: "third"}})
    latex = report.exports.files["classes.tex"].decode()
    assert r"a\&b & 50 & 22.0 (100.0) & 0.0 (100.0) & " in latex


def test_curve_csv_agrees_with_table(report):
    rows = [row for row in read_rows(report, "curves.csv") if row["eps"] == "0.3"]
    assert [float(row["robust_accuracy"] or row["robust_or_rejected"]) for row in rows] == [
        row.means["robust_accuracy"] for row in report.summary.rows
    ]
    interval = f"{100 * float(rows[1]['lower']):.1f} to {100 * float(rows[1]['upper']):.1f}"
    assert interval in Page(report.render()).texts


def test_pdf_is_reproducible_and_has_no_type_3_font(report, tmp_path, monkeypatch):
    curves = {"trades": report.exports.curves["trades beta=1"]}
    contents = set()
    for timestamp in ("1000000000", "2000000000"):  # what Matplotlib and fontTools take for now
        monkeypatch.setenv("SOURCE_DATE_EPOCH", timestamp)
        save_curves(curves, tmp_path / "curve.pdf")
        contents.add((tmp_path / "curve.pdf").read_bytes())
    (content,) = contents
    assert content.startswith(b"%PDF") and b"/Type3" not in content


def test_report_folds_parameters(report):
    assert re.search(
        r"<details>.*params.yaml.*\n<pre>seeds: \[0\]</pre>\n</details>", report.render()
    )
