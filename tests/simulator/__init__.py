"""A deterministic simulator for the core and the recipes. See docs/simulator.md, and start reading at history.py."""
