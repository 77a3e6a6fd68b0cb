"""Serve the example on this machine's loopback, until Ctrl-C."""

import argparse
import socket
import sys
from contextlib import suppress
from pathlib import Path

from fedkeel.config.tables import read_tables, with_settings
from fedkeel.core.phrases import install_command
from fedkeel.errors import Error

HOST = "127.0.0.1"


def serve(arguments: argparse.Namespace) -> None:
    try:
        import uvicorn

        from fedkeel.examples.browser.back_end import back_end
    except ImportError:
        raise Error(f"This example needs an extra: {install_command('device-example')}") from None
    from fedkeel.devices import Server
    from fedkeel.examples.browser.wasm import found_or_built

    # As a dict the experiment no longer says where its file was.
    rows = f"data.name={Path(__file__).with_name('strokes.py')}:rows"
    experiment = with_settings(read_tables(Path(__file__).with_name("experiment.toml")), [rows, *arguments.set]).values
    wasm = found_or_built(arguments.wasm)
    try:
        listener = socket.create_server((HOST, arguments.port))
    except (OSError, OverflowError) as failure:
        raise Error(f"Cannot listen on port {arguments.port}: {failure}. Choose another with --port.") from None
    with listener, Server(experiment, arguments.out, arguments.resume) as server:
        print(f"Open http://{HOST}:{listener.getsockname()[1]}/ in a few tabs. Ctrl-C stops the server.", flush=True)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(back_end(server, wasm), log_level="warning")).run([listener])
    status = server.status()
    print(f"The run is in {arguments.out}: {status['status']} after {status['round']} of {status['rounds']} rounds.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fedkeel.examples.browser", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/browser"), help="the run folder")
    parser.add_argument("--resume", action="store_true", help="continue the run in that folder")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    parser.add_argument("--wasm", type=Path, help="a fedkeel.wasm that has been built already")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a key")
    try:
        serve(parser.parse_args())
    except Error as failure:
        sys.exit(f"Error: {failure}")


if __name__ == "__main__":
    main()
