"""The modules, and the public functions that take them."""
