"""The table of known errors. It feeds `explain`, the notes on exceptions and docs/troubleshooting.md."""

from safetrain._explain.known import devices, graphs, processes, values

SECTIONS = {
    "Graphs and gradients": graphs.ROWS,
    "Labels and values": values.ROWS,
    "Devices and builds": devices.ROWS,
    "Memory, workers and ranks": processes.ROWS,
}
KNOWN = tuple(row for rows in SECTIONS.values() for row in rows)
