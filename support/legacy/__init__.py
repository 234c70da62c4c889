"""Runs of formats 1 and 2, for sampling alone. run_folder.py comes in through loading.py."""
