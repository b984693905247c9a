"""From rows to mergeable values: `Table` -> `Rows` -> `Block` -> `Moments`."""
