"""A hotfix patches an installed torch as it is imported, and writes nothing into it.

install.py and loader.py run in that torch's Python. They import nothing of fp8build.
"""
