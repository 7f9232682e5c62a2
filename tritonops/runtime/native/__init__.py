"""The C++ modules, and how they are built."""
