"""A real ComfyUI on the loopback address, with halfbyte's pack and `probe_nodes.py` installed."""

import json
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

PACK = Path(__file__).parents[2] / "integrations" / "comfyui"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class WorkflowError(Exception):
    pass


class Node:
    """As an input it stands for its first output, and `node[1]` for the second."""

    def __init__(self, kind: str, /, **inputs: Any) -> None:
        self.kind, self.inputs = kind, inputs

    def __getitem__(self, index: int) -> "Output":
        return Output(self, index)


class Output(NamedTuple):
    node: Node
    index: int


def prompt_of(last: Node) -> dict[str, Any]:
    prompt: dict[str, Any] = {}
    numbers: dict[Node, str] = {}

    def link(value: Any) -> Any:
        if not isinstance(value, Node | Output):
            return value
        node, index = value[0] if isinstance(value, Node) else value
        if node not in numbers:
            numbers[node] = number = str(len(numbers))
            prompt[number] = {"class_type": node.kind, "inputs": {key: link(one) for key, one in node.inputs.items()}}
        return [numbers[node], index]

    link(last)
    return prompt


def loader(name: str, precision: str = "auto", **choices: Any) -> Node:
    usual = {"attention": "auto", "sparse": "auto", "sol_tau": 1.0, "vsa_sparsity": 0.8}
    return Node("HalfbyteH3Loader", unet_name=name, precision=precision, **usual | choices)


def stock_loader(name: str) -> Node:
    return Node("UNETLoader", unet_name=name, weight_dtype="default")


def with_lora(model: Node, name: str, strength: float, kind: str = "LoraLoaderModelOnly") -> Node:
    return Node(kind, model=model, lora_name=name, strength_model=strength)


def probed(model: Node, patch: str) -> Node:
    return Node("ProbePatch", model=model, patch=patch)


def sampled(model: Node, clip: Node, **changes: Any) -> Node:
    """`clip` gives a conditioning and a latent."""
    usual = {"seed": 1, "steps": 4, "cfg": 1.0, "sampler_name": "res_multistep", "scheduler": "simple", "denoise": 1.0}
    return Node(
        "KSampler", model=model, **usual | {"positive": clip, "negative": clip, "latent_image": clip[1]} | changes
    )


def wait_for(condition: Callable[[], Any], what: str, seconds: float = 600) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(what)
        time.sleep(0.02)
    return result


class Server:
    """`base` holds its models, outputs and log. ComfyUI's requirements must be in this Python."""

    def __init__(self, comfyui: Path, base: Path, *flags: str) -> None:
        self.base, self._log = base, base / "log.txt"
        for folder in ("custom_nodes", "front", "user", "models/diffusion_models", "models/loras"):
            (base / folder).mkdir(parents=True, exist_ok=True)
        for name, source in {"halfbyte": PACK, "probe_nodes.py": Path(__file__).with_name("probe_nodes.py")}.items():
            (base / "custom_nodes" / name).unlink(missing_ok=True)
            (base / "custom_nodes" / name).symlink_to(source.resolve())
        with socket.socket() as spare:
            spare.bind(("127.0.0.1", 0))
            port = spare.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        words = [sys.executable, comfyui / "main.py", "--listen", "127.0.0.1", "--port", port, "--disable-api-nodes"]
        words += ["--base-directory", base, "--front-end-root", base / "front", "--database-url", "sqlite:///:memory:"]
        with self._log.open("w") as log:
            self._process = subprocess.Popen([*map(str, words), *flags], stdout=log, stderr=subprocess.STDOUT)

    def __enter__(self) -> "Server":
        try:
            wait_for(lambda: self._require_alive() and "To see the GUI go to" in self.log(), "ComfyUI did not start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def ask(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        try:
            with _OPENER.open(urllib.request.Request(self.url + path, data)) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise WorkflowError(error.read().decode()) from None

    def submit(self, last: Node, client: str = "") -> str:
        """Queues a `ProbeReport` of `last`, which is a latent unless it is that report itself."""
        inputs = last.inputs if last.kind == "ProbeReport" else {"latent": last}
        prompt = prompt_of(Node("ProbeReport", name=uuid.uuid4().hex, **inputs))
        return str(self.ask("/prompt", {"prompt": prompt, "client_id": client})["prompt_id"])

    def result(self, number: str) -> dict[str, Any]:
        entry = wait_for(lambda: self._require_alive() and self.ask(f"/history/{number}"), "no result")[number]
        for kind, details in entry["status"]["messages"]:
            if kind in ("execution_error", "execution_interrupted"):
                raise WorkflowError(
                    f"{kind}: {details.get('exception_message')}{''.join(details.get('traceback', ''))}"
                )
        return dict(entry["outputs"]["0"]["report"][0])

    def run(self, last: Node) -> dict[str, Any]:
        return self.result(self.submit(last))

    def _require_alive(self) -> bool:
        if self._process.poll() is not None:
            raise WorkflowError(f"ComfyUI has ended:\n{self.log()[-3000:]}")
        return True
