"""One module or package for each service, which translates `leaderlib.contract`. They share only `transport`."""
