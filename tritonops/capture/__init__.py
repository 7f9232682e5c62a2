"""The graph of ATen calls, and what is known of each call. See docs/recorder.md."""
