"""`python -m jaxglm` is the `jaxglm` command."""

from jaxglm.cli import main

main()
