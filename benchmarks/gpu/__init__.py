"""GPU benchmarks. They import only the library, and split their work into ten-minute runs."""
