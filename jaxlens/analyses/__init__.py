"""Published analyses as short recipes over the library, and the command line."""
