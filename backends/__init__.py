"""One module for each service. Each translates `leaderlib.contract` and holds no policy."""
