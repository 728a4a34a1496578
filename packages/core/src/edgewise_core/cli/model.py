"""How the commands of `edgewise` name a model, its settings and its source."""

from collections.abc import Callable

import click

from edgewise_core.evaluation.options import RECORDED_SOURCE
from edgewise_core.system.command import F, pairs_option


def model_argument(*, required: bool) -> Callable[[F], F]:
    return click.argument("model", required=required, metavar="MODEL")


def settings_option(command: F) -> F:
    text = "A setting of the runtime, such as precision=high or engine=openvino. Repeatable."
    decorate: Callable[[F], F] = pairs_option("--set", "settings", help=text)
    return decorate(command)


def reference_option(text: str) -> Callable[[F], F]:
    return click.option(
        "--reference", is_flag=False, flag_value=RECORDED_SOURCE, metavar="[SOURCE]", help=text
    )
