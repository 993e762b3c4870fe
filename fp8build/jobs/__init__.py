"""Work that runs in a process of its own, here or on a node, and reports through files."""
