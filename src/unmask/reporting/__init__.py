"""Tables, plots and the HTML report. Runs no model."""
