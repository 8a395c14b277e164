"""Serves a package from several GPUs or hosts, on Ray Serve. `application` is the only public name."""

import argparse
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from runtime.cluster.placement import check_count
from runtime.errors import StillframeError
from runtime.http.settings import add_flags, read_flags

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["application"]

_log = logging.getLogger(__name__)


def application(arguments: Mapping[str, Any]) -> "Application":
    """The builder for `serve run` and Serve's config files. It takes `package`, `replicas` and the server's flags."""
    parser = _Arguments(allow_abbrev=False, add_help=False)
    parser.add_argument("--package", required=True)
    parser.add_argument("--replicas", type=int)
    add_flags(parser)
    options = parser.parse_args(
        f"--{name.replace('_', '-')}={value}"
        for name, values in arguments.items()
        for value in (values if isinstance(values, list) else [values])
        if value is not None
    )
    settings = read_flags(options)
    check_count(options.replicas)
    if not settings.api_key:  # Where Serve's proxies listen is not known here.
        _log.warning("There is no API key. Give api_key, unless Serve's proxies listen on loopback alone.")

    from runtime.cluster.deployments import behind_proxies

    return behind_proxies(options.package, options.replicas, settings)


class _Arguments(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StillframeError(f"The application's arguments are wrong: {message}. They are listed in docs/cluster.md.")
