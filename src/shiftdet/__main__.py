"""`python -m shiftdet`."""

from shiftdet.cli import main

main(prog_name="shiftdet")
