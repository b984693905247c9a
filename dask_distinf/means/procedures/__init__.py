"""The tests of means whose rows are independent."""
