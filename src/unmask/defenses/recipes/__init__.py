"""One recipe per file; `unmask.defenses.recipe` describes the interface."""
