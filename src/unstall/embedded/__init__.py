"""The watcher as a separate process, attached to the program that asks for it.

It watches in spans: a cell, a `with` block, or the rest of a script. To the rules each span is a job of its
own, and the time between two spans does not exist.
"""
