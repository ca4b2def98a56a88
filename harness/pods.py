"""What differs between two containers of one deployment, made with a mount namespace."""

import shutil
from dataclasses import dataclass
from pathlib import Path

_MOUNT_AND_RUN = 'mount -t tmpfs hook "$1" && mount -t tmpfs home "$2" && shift 2 && exec "$@"'


@dataclass(frozen=True)
class Pod:
    """It has a mount point, a `HOME`, an address and a copy of the model that no other has."""

    directory: Path
    number: int

    @classmethod
    def create(cls, parent, number, model):
        pod = cls(parent / f"pod{number}", number)
        shutil.copytree(model, pod.model)
        pod.home.mkdir()
        pod.hook.mkdir()
        return pod

    @property
    def model(self):
        return self.directory / "model"

    @property
    def home(self):
        return self.directory / "home"

    @property
    def hook(self):
        """As NVIDIA's container hook mounts one, under a new name each time."""
        return self.directory / f"nvidia-ctk-hook-{self.number}"

    @property
    def via(self):
        return "unshare", "--mount", "sh", "-c", _MOUNT_AND_RUN, "sh", self.hook, self.home

    @property
    def env(self):
        address = f"127.0.0.{self.number + 2}"
        name = f"pod-{self.number}"
        addresses = dict.fromkeys(["POD_IP", "VLLM_HOST_IP", "SGLANG_HOST_IP"], address)
        names = {"HOSTNAME": name, "OTEL_RESOURCE_ATTRIBUTES": f"k8s.pod.name={name}"}
        return {"HOME": str(self.home), **addresses, **names}

    def remove(self):
        shutil.rmtree(self.directory)
