"""What the benchmarks share: a scripted model, a scratch stage, projects, clients, clocks and tables."""
