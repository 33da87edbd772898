"""`unmask sweep`: search for the parameters with the best robust accuracy on validation images."""
