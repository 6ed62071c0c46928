"""The program that runs inside the sandbox.

Each start delays a first command, so it runs under `python -I -S`, imports nothing else of Treadle, and prefers the
standard library's C modules, and those that `os` has loaded already, to their slower wrappers.
"""
