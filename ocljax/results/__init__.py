"""Results of runs and sweeps, and their ranking."""
