"""`LinearDiscriminant`: the exact rule, and the protocols with O(p) messages."""
