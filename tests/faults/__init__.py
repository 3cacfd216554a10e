"""The fault run: real clusters, real clients, a seeded schedule of faults, and a checker. See docs/faults.md."""
