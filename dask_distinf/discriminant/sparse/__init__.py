"""`SparseLinearDiscriminant`: a linear rule on a few of very many features."""
