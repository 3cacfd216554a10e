"""Jobs that run once for each slot, however many servers call or serve them.

The name's lock stops overlap. Its durable value, written only under that lock's guard, says which slot ran last.
"""
