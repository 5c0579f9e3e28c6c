"""`python -m ocljax`."""

from ocljax.cli.main import main

main()
