"""`python -m tileseek_service` is the `tileseek` command."""

from tileseek_service.cli.main import main

if __name__ == "__main__":
    main()
