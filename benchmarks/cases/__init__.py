"""One call of every public array kernel, for `benchmarks.interfaces` and the lowering tests."""
