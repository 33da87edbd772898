"""Call an arbitrary classifier without side effects, and detect its properties."""
