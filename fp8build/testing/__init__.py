"""From modules to test results.

worker.py and probe.py are scripts for the module's Python, which may be as old as 3.9 and have
pytest 6. They import nothing of fp8build.
"""
