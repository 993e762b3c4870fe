"""Process groups, amax reduction and FSDP2."""
