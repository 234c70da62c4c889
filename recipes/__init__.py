"""How the shipped weights are made. Start at shipped.py."""
