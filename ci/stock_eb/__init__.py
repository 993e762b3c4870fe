"""Checks the committed easyconfigs with stock EasyBuild, and writes their index."""
