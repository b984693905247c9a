"""The test suite. It is a regular package so that no installed package named `tests` shadows it."""
