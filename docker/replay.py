"""Run a Dockerfile's steps without a container engine, and check the server that results.

    sudo /usr/bin/python3 docker/replay.py docker/cpu.Dockerfile [VARIABLE=value ...]

The system's Python stands in for the base image, and a temporary directory for its root. It needs
root, as a build does, to hand the data directory to the image's user and to become that user.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

CONTEXT = Path(__file__).parent.parent
IMAGE_PATHS = re.compile(r"""(?<=[\s"=])/(?=(src|opt|data)\b)""")
SYSTEM_PATH = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath])}


def build(dockerfile, root):
    """Carry out COPY and RUN, and return the image's variables and its other instructions."""
    text = IMAGE_PATHS.sub(f"{root}/", dockerfile.read_text().replace("\\\n", ""))
    variables, instructions = {}, {}
    for name, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if name == "COPY":
            *sources, target = rest.split()
            os.makedirs(target, exist_ok=True)
            for source in map(CONTEXT.joinpath, sources):
                if source.is_dir():
                    shutil.copytree(source, target, dirs_exist_ok=True)
                else:
                    shutil.copy(source, target)
        elif name == "RUN":
            subprocess.run(rest, shell=True, check=True, env=os.environ | SYSTEM_PATH)
        elif name == "ENV":
            variables.update(pair.split("=", 1) for pair in rest.split())
        else:
            instructions[name] = rest
    return variables, instructions


def check(variables, instructions, root):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # With no container around it, the server stays on loopback.
    local = {"EINFOLD_HOST": "127.0.0.1", "EINFOLD_PORT": str(port), "EINFOLD_TOKENS": "a:replay"}
    user, group = map(int, instructions["USER"].split(":"))
    inside = {"env": variables | local | SYSTEM_PATH, "user": user, "group": group, "cwd": root}

    def is_healthy():
        command = instructions["HEALTHCHECK"].partition("CMD")[2]
        return not subprocess.run(command, shell=True, capture_output=True, **inside).returncode

    def call(method, path, document=None):
        headers = {"authorization": "Bearer replay", "content-type": "application/json"}
        body = document and json.dumps(document).encode()
        request = Request(f"http://127.0.0.1:{port}{path}", body, headers, method=method)
        with build_opener(ProxyHandler({})).open(request) as reply:
            return reply.read()

    for is_restart in (False, True):
        assert not is_healthy()
        with subprocess.Popen(json.loads(instructions["CMD"]), **inside) as server:
            try:
                while not is_healthy():
                    assert server.poll() is None, "the server stopped"
                    time.sleep(0.5)
                if not is_restart:
                    call("PUT", "/v1/tensors/a", [1.0, 2.0])
                request = {"equation": "i,i", "operands": [{"ref": "a"}] * 2, "optimize": "greedy"}
                assert json.loads(call("POST", "/v1/einsum", request))["result"]["data"] == [5]
                assert call("GET", "/inspect/inspector.js")
            finally:
                server.terminate()
    assert (Path(instructions["VOLUME"]) / "einfold.sqlite").stat().st_uid == user != 0


def main(dockerfile, *overrides):
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        variables, instructions = build(Path(dockerfile), root)
        check(variables | dict(pair.split("=", 1) for pair in overrides), instructions, root)
    print(f"{dockerfile}: built, healthy as its user, and kept a tensor across a restart")


if __name__ == "__main__":
    main(*sys.argv[1:])
