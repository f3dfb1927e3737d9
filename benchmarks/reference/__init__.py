"""Plain NumPy versions of the kernels, written from the equations; the tests share them."""
