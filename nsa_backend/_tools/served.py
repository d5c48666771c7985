"""`python -m nsa_backend._tools.served`: the command of throughput/served.py."""

from .throughput.served import main

if __name__ == "__main__":
    raise SystemExit(main())
