"""From a matrix's entries to EasyBuild recipes."""
