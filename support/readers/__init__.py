"""The formats that datasets come in. docs/datasets.md is their manual."""
