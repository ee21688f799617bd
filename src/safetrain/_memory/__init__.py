"""oom_guard and the mechanisms under it."""
