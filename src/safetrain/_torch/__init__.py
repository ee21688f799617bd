"""Every use of a private torch or Lightning API. Each has a test in tests/internals that fails when it moves."""
