"""`explain`, and the table of known errors. Nothing here imports torch."""
