"""leaderlib, its peers and the floor, side by side. Run `scripts/benchmark`; the method is in docs/speed.md."""
