"""The records of an install prefix's builds, and the publication of their modules."""
