"""From modules to test results.

worker/ and probe.py run in the module's Python, which may be as old as 3.9 and have pytest 6. They
import nothing else of fp8build.
"""
