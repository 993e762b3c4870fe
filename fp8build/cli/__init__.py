"""The command line. It parses and prints; the other packages hold the logic."""
