"""Work that runs in a process of its own, here or under Slurm, and reports through files."""
