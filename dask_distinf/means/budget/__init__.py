"""Protocols under a hard limit on the bytes that each partition sends.

The coordinator is the partition with the most complete rows, and its own rows cost nothing.
"""
