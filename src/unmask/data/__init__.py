"""Dataset sources, class selection, splits and conversion to tensors."""
