"""The pytest process of a cell, with a plugin for each thing that it adds to plain pytest."""
