"""`python -m jitcache`"""

from jitcache.cli import main

main()
