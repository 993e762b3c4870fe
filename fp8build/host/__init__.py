"""What the host must provide: the site's own where it has one, else conda-forge's."""
