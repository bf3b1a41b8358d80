"""What is kept on disk: run folders, checkpoints and exports. No pickle is written or read."""
