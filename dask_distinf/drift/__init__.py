"""Monitoring a table: each current batch of rows is compared with the variation among earlier batches."""
