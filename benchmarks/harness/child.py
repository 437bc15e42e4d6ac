"""The program that each process of a job runs."""

from .processes import main

if __name__ == "__main__":
    main()
