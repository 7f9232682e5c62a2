"""The compiler's types, with their printer and verifier."""
