"""How the shipped weights are made. Internal: nothing here is promised to later releases."""
