"""Job results, by key and in the outputs of DVC stages."""
