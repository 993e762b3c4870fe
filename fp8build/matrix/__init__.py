"""From matrix.toml to cells."""
