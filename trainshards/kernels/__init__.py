"""The inner loops, for work that NumPy and Arrow cannot do quickly.

Files named `*loops.py` hold the loops, which Cython compiles, and `library.py` loads them.
Each other module prepares the arrays for one kind of work, and is what the rest calls.
"""
