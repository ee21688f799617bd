"""`check`, `explain` and `doctor`. Importing this package, or `explain`, never imports torch."""
