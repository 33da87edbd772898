"""Format tables as LaTeX that pdfLaTeX compiles, whatever characters their names contain."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import batched

from unmask.reporting.table_export import TableCells

PREAMBLE_COMMENT = r"% Needs \usepackage{booktabs,graphicx}"
MAX_ROWS_PER_FLOAT = 40  # a float cannot break across pages
SCALE_TO_LINE_WIDTH = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma "
    "sigma tau upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi "
    "Omega"
)
MATH_COMMANDS = dict(zip("αβγδεζηθικλμνξπρςστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK_NAMES.split(), strict=True))
MATH_COMMANDS |= {"ℓ": "ell", "∞": "infty", "±": "pm", "×": "times", "·": "cdot", "→": "to"}
MATH_COMMANDS |= {"≤": "leq", "≥": "geq", "≈": "approx", "†": "dagger"}
ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"$\\{command}$" for character, command in MATH_COMMANDS.items()},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),  # LaTeX uses the Latin letters
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, LaTeX would read a length
    "*": "{*}",
    '"': "''",
    "’": "'",
    "–": "--",
    "—": "---",
    "−": "$-$",
    "ℓ∞": r"$\ell_\infty$",
    "ℓ1": r"$\ell_1$",
    "ℓ2": r"$\ell_2$",
}
# The letters and the combining accents that LaTeX's default font encoding has.
NATIVE_LETTERS = "ßæÆøØœŒłŁı"
ACCENT_COMMANDS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


@dataclass(frozen=True)
class LatexTable:
    cells: TableCells
    caption: str
    label: str  # for \ref
    left_aligned_columns: Collection[int] = (0, -1)
    bold_cells: Collection[tuple[int, int]] = ()  # row and column indices in `cells`


def format_latex(*tables: LatexTable) -> str:
    """Return `table` floats with captions. A long table continues in further floats."""
    lines = [PREAMBLE_COMMENT]
    for table in tables:
        lines += _iter_table_lines(table)
    return "\n".join(lines) + "\n"


def escape_latex(text: str) -> str:
    """Escape `text`. A character that pdfLaTeX cannot typeset becomes its code point."""
    characters = re.findall(r"ℓ[∞12]|.", unicodedata.normalize("NFC", text), re.DOTALL)
    return "".join(map(_escape_character, characters))


def find_highest_cells(cells: TableCells, columns: Collection[int]) -> set[tuple[int, int]]:
    """Return the indices of each column's highest figure as printed, unless it is the only one."""
    highest_cells = set()
    for column in columns:
        value_by_row = {
            row_index: float(match[0])
            for row_index, row in enumerate(cells)
            if row_index > 0 and (match := re.match(r"-?\d+\.\d+", row[column]))
        }
        if len(value_by_row) > 1:
            highest = max(value_by_row.values())
            highest_cells |= {(row, column) for row in value_by_row if value_by_row[row] == highest}
    return highest_cells


def _escape_character(character: str) -> str:
    if character in ESCAPES:
        return ESCAPES[character]
    if character.isspace():
        return " "
    if (character.isascii() and character.isprintable()) or character in NATIVE_LETTERS:
        return character
    decomposed = unicodedata.normalize("NFKD", character)
    if len(decomposed) == 2 and decomposed[1] in ACCENT_COMMANDS and decomposed[0].isalpha():
        base, accent = decomposed[0], decomposed[1]
        if base.isascii():
            return f"\\{ACCENT_COMMANDS[accent]}{{{base}}}"
        if base in ESCAPES:  # a Greek letter is a math symbol, which takes no text accent
            return ESCAPES[base]
    elif decomposed != character and all(part.isascii() or part in ESCAPES for part in decomposed):
        return "".join(map(_escape_character, decomposed))
    return f"{{[}}U+{ord(character):04X}]"


def _iter_table_lines(table: LatexTable) -> Iterator[str]:
    def format_row(row_index: int) -> str:
        texts = [escape_latex(cell) for cell in table.cells[row_index]]
        for column, text in enumerate(texts):
            if (row_index, column) in table.bold_cells:
                texts[column] = rf"\textbf{{{text}}}"
        return " & ".join(texts) + r" \\"

    alignments = ["r"] * len(table.cells[0])
    for column in table.left_aligned_columns:
        alignments[column] = "l"
    for row_indices in batched(range(1, len(table.cells)), MAX_ROWS_PER_FLOAT, strict=False):
        yield r"\begin{table}[tbp]"
        yield r"\centering"
        if row_indices[0] == 1:
            yield rf"\caption{{{escape_latex(table.caption)}}}"
            yield rf"\label{{{table.label}}}"
        else:
            yield rf"\caption{{Table~\ref{{{table.label}}}, continued.}}"
        yield r"\smallskip"
        yield SCALE_TO_LINE_WIDTH
        yield rf"\begin{{tabular}}{{{''.join(alignments)}}}"
        yield from (r"\toprule", format_row(0), r"\midrule", *map(format_row, row_indices))
        yield from (r"\bottomrule", r"\end{tabular}}", r"\end{table}")
