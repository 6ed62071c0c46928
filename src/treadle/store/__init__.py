"""What Treadle keeps on disk: journals and checkpoints."""
