"""Selection rules. Each selects features, and finds where on a line of problems it would select the same."""
