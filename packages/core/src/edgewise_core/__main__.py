"""The `edgewise` command. Bare core installs it too, so it first checks for the extra."""

import sys

from edgewise_core.errors import EdgewiseError, require


def main() -> None:
    try:
        require("click", "msgspec", "scipy", "tabulate", package="core", extra="cli")
    except EdgewiseError as error:
        sys.exit(f"Error: {error}")
    from edgewise_core.cli.main import edgewise

    edgewise()


if __name__ == "__main__":
    main()
