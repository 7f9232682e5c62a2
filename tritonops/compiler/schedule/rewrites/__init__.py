"""Each turns a kernel into one that takes fewer instructions or wider accesses."""
