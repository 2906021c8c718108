"""The two-pass sink, without Beam. Every stage can run twice without harm.

    resume       decides whether there is anything to do, and what can be kept
    staging      the first pass: saves each chunk as a file
    layout       adds up what was staged, and decides which rows go to which shard
    writing      the second pass: writes each shard from the staged chunks
    publishing   moves the finished files into the output folder

`provenance` records what an output was made from, and `appending` adds a part to one.
"""
