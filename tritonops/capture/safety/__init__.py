"""The Python half of the recorder's invariants. See docs/recorder.md."""
