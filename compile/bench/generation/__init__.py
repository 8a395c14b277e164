"""The benchmark of a package that generates. Each module does the job of its namesake in `compile.bench`."""
