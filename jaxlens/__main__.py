"""`python -m jaxlens`."""

from jaxlens.analyses.cli import main

if __name__ == "__main__":
    main()
