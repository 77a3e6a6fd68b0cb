"""`python -m fedkeel`."""

from fedkeel.cli import main

main()
